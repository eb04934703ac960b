"""Takes one safeguard at a time out of a copy of the source, and sees that a test then fails.

An argument limits the run to the safeguards whose names contain it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Each is a file, a text in it, its replacement, and the tests that must notice.
MUTATIONS = {
    "the stamp recheck": (
        "replay/gather.c",
        "!whole[i] || !row_is_committed((row_header *)rows[i], (uint64_t)ids[i])",
        "!whole[i]",
        "replay/test_table_faults.py::test_a_sampler_that_is_overtaken_draws_again",
    ),
    "a mirror's check after its copy": (
        "replay/mirror/refresh.cu",
        "if (is_lapped || was_skipped(arguments, index))",
        "if (was_skipped(arguments, index))",
        "gpu/test_mirror_faults.py -k dropped",
    ),
    "a mirror's check before its copy": (
        "replay/mirror/refresh.cu",
        "if (is_lapped || was_skipped(arguments, index))",
        "if (is_lapped || (was_skipped(arguments, index) && !id))",
        "gpu/test_mirror_faults.py -k unfinished_row",
    ),
    "the recheck of a cell's word": (
        "replay/fields/cells.c",
        "if (atomic_load(&pool->words[slot]) == word)",
        "if (atomic_load(&pool->words[slot]) >= word)",
        "replay/test_mutable.py -k stopped_reader",
    ),
    "the pin recheck": (
        "weights/reader.c",
        "LIKELY(now == newest)",
        "LIKELY(newest)",
        "weights/test_weights_faults.py::test_a_reader_resumed_after_its_buffer_could_be_reused_gets_a_whole_version",
    ),
    "the recheck of the lookup table's generation": (
        "store/keyed/direct.c",
        "if (atomic_load(&table->generation) == generation)",
        "if (atomic_load(&table->generation) + 1)",
        "store/test_direct_reads.py -k stopped_reader",
    ),
    "the lookup table's half-made change": (
        "store/keyed/direct.c",
        "generation & 1 ? atomic_load(&table->changing_at) : NO_SLOT",
        "NO_SLOT",
        "store/test_direct_reads.py -k half_made",
    ),
    "a batch's one step": (
        "store/keyed/server/kind.c",
        "lookup_unsettle(heap, batch_key(&batch, i));",
        "(void)i;",
        "store/test_direct_reads.py -k part_of_a_batch",
    ),
    "the manifest's sync": (
        "disk/files.c",
        'return fsync(fd) < 0 ? fail_errno("cannot sync %s/%s"',
        'return strcmp(name, "manifest") && fsync(fd) < 0 ? fail_errno("cannot sync %s/%s"',
        "disk/test_power_cut.py::test_the_old_or_the_new_checkpoint_loads_whole[drop]",
    ),
    "the sync of a closed chunk": (
        "disk/chunk_writer.c",
        "fd < 0 || fsync(fd) < 0",
        "fd < 0",
        "disk/test_power_cut.py -k more_files",
    ),
    "the journal's sync": (
        "disk/journal.c",
        "fsync(writer->fd) < 0",
        "!writer->committed && fsync(writer->fd) < 0",
        "store/test_queues.py -k power",
    ),
    "the withdrawal of a request": (
        "ipc/connection.c",
        "self->unanswered && mailbox_withdraw(&area_of(self)->requests)",
        "self->unanswered && !self->greeted",
        "ipc/test_once_only.py -k gives_up",
    ),
    "the wait for a request that has begun": (
        "ipc/job.c",
        "own->state != EXCHANGE_UNSENT && !own->request->is_query",
        "own->state == EXCHANGE_ANSWERED",
        "ipc/test_once_only.py -k past_its_timeout",
    ),
    "the scrub": (
        "supervisor/scrub.c",
        "each->id - range.first_id <= range.last_offset",
        "each->id == range.first_id",
        "disk/test_decay.py -k scrub",
    ),
    "the check of a journal's length": (
        "disk/journal.c",
        " || reader->end < reader->start.bytes",
        "",
        "disk/test_decay.py -k lacks_an_acknowledged",
    ),
}


def exit_status(copy, tests):
    subprocess.run(["cmake", "--build", "build"], cwd=copy, check=True, stdout=subprocess.DEVNULL)
    environment = os.environ | {"PYTHONPATH": str(copy / "build/python")}
    pytest = [sys.executable, "-m", "pytest", "-x", *f"tests/{tests}".split()]
    return subprocess.run(pytest, cwd=copy, env=environment, stdout=subprocess.DEVNULL).returncode


def main():
    with tempfile.TemporaryDirectory(prefix="rlshm-mutations.") as directory:
        copy = shutil.copytree(ROOT, Path(directory) / "source", ignore=shutil.ignore_patterns("build", ".*"))
        options = [
            "-DRLSHM_PYTHON=ON",
            "-DRLSHM_TESTS=ON",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        subprocess.run(
            ["cmake", "-G", "Ninja", "--log-level=WARNING", "-B", "build", *options], cwd=copy, check=True
        )
        for name, (file, text, replacement, tests) in MUTATIONS.items():
            if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
                continue
            source = (copy / file).read_text()
            assert source.count(text) == 1, f"{file} no longer has {name} as it is listed here"
            assert exit_status(copy, tests) == 0, f"{tests} fails even with {name}"
            (copy / file).write_text(source.replace(text, replacement))
            assert exit_status(copy, tests) == 1, f"{tests} passes without {name}"
            (copy / file).write_text(source)
            print(f"without {name}, {tests} fails", flush=True)


if __name__ == "__main__":
    main()
