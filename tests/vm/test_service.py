"""The package and its units under a real systemd. The tests run in order, on one machine."""

import json
import re

import pytest
from guest import Guest, make_disks

import rlshm

pytestmark = pytest.mark.timeout(900)

UNIT = "rlshm@alice.service"
HANDLE = "rlshm:/run/rlshm/alice.socket#run-7"
SERIALS = "stored(table)['next']['serial'].tolist()"


class Machine:
    def __init__(self, directory):
        make_disks(directory)
        self.directory, self.guest = directory, None

    def boot(self):
        self.guest = Guest(self.directory)
        self.guest.await_boot()
        return self.guest


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    built = Machine(tmp_path_factory.mktemp("guest"))
    try:
        built.boot()
        yield built
    finally:
        built.guest.kill()


@pytest.fixture
def guest(machine):
    return machine.guest


def unit_property(guest, name):
    return guest.sh(f"systemctl show --value -p {name} {UNIT}")


def assert_rows(guest, count):
    assert guest.client(f"{SERIALS} == list(range({count}))")


def test_the_package_installs_and_the_service_starts(guest):
    guest.sh("dpkg -i /opt/rlshm/rlshm.deb && useradd -m -u 1000 alice && useradd -m -u 1001 bob")
    guest.sh("install -d -o alice -m 700 /nvme/alice && mkdir /etc/rlshm")
    guest.sh("echo RLSHM_STATE_DIR=/nvme/alice > /etc/rlshm/alice.env")
    assert guest.sh(f"systemd-analyze verify {UNIT} 2>&1") == ""
    guest.sh(f"systemctl enable --now {UNIT}")
    status = json.loads(guest.sh("runuser -u alice -- rlshm status --json"))
    assert (status["pid"], status["state_dir"]) == (int(unit_property(guest, "MainPID")), "/nvme/alice")
    assert unit_property(guest, "ActiveState") == "active"


def test_other_users_are_turned_away(guest):
    for user in ("bob", "root"):
        assert "start yours" in guest.sh(
            f"! runuser -u {user} -- rlshm status --socket /run/rlshm/alice.socket 2>&1"
        )


def pages_by_node(guest):
    """Of each large segment that alice's process maps."""
    lines = guest.client("open('/proc/self/numa_maps').read()").splitlines()
    found = [
        {int(n): int(pages) for n, pages in re.findall(r"N(\d)=(\d+)", line)} | {"huge": " huge " in line}
        for line in lines
        if "memfd:rlshm" in line
    ]
    return [pages for pages in found if pages["huge"] or pages.get(0, 0) + pages.get(1, 0) > 1000]


def test_an_ordinary_user_fills_a_hugetlb_table_on_a_chosen_node(guest):
    guest.run("alice = client_of(1000)")
    assert guest.client("rlshm.attach('run-7').handle") == HANDLE
    guest.client(f"job = rlshm.open('{HANDLE}')")
    guest.client(
        "table = job.table('replay', 50_000, backing='hugetlb', numa=1)\n"
        "table.extend(rows(1, 0, 50_000, 100))"
    )
    assert pages_by_node(guest) == [{1: 21, "huge": True}]
    guest.client("job.remove('replay')")
    with pytest.raises(rlshm.NoSpace, match="hugetlb pages"):  # the pool has them, but not on that node
        guest.client("job.table('large', 100_000, backing='hugetlb', numa=1, like=row(1, 0, 100))")
    for numa, expected in [
        (1, {1: 10752}),
        ("interleave", {0: pytest.approx(5376, abs=256), 1: pytest.approx(5376, abs=256)}),
    ]:
        guest.client(
            f"table = job.table('replay', 50_000, backing='memory', numa={numa!r}, like=row(1, 0, 100))"
        )
        assert pages_by_node(guest) == [expected | {"huge": False}]
        guest.client("job.remove('replay')")
    guest.client(
        "table = job.table('replay', 100_000, backing='hugetlb', numa=1); table.extend(rows(1, 0, 1000))"
    )
    guest.client("spilled = job.table('spilled', 50_000, memory='512K'); spilled.extend(rows(2, 0, 30_000))")
    guest.client("weights = job.weights('policy'); weights.publish(model(1)); view = weights.view()")
    assert "io_uring" in guest.sh(f"ls -l /proc/{unit_property(guest, 'MainPID')}/fd")


@pytest.mark.parametrize(
    ("number", "how"), [(1, f"systemctl kill -s KILL {UNIT}"), (2, f"systemctl restart {UNIT}")]
)
def test_rows_and_clients_survive_in_memory(guest, number, how):
    pid = unit_property(guest, "MainPID")
    guest.sh(how)
    guest.client(
        f"table.extend(rows(1, {1000 * number}, 1000)); [weights.publish(model(2)) for _ in range(3)]"
    )
    status = guest.client("rlshm.status()")
    assert status["restarts"] == number and str(status["pid"]) == unit_property(guest, "MainPID") != pid
    assert len(status["jobs"][0]["clients"]) == 1 and guest.client("value_of(view)") == 1
    assert_rows(guest, 1000 * (number + 1))
    assert guest.client("table.sample_slices(1, 7).ids.size, len(stored(spilled).ids)") == (7, 30_000)


def test_a_hung_supervisor_is_replaced_by_the_watchdog(guest):
    guest.sh(f"mkdir /run/systemd/system/{UNIT}.d")
    guest.sh(f"printf '[Service]\\nWatchdogSec=3\\n' > /run/systemd/system/{UNIT}.d/quick.conf")
    guest.sh(f"systemctl daemon-reload && systemctl restart {UNIT}")
    pid = unit_property(guest, "MainPID")
    guest.sh("sleep 7")
    assert unit_property(guest, "MainPID") == pid
    guest.sh(f"kill -STOP {pid}")
    guest.run(
        f"eventually(lambda: sh('systemctl show --value -p MainPID {UNIT}') not in ('0', '{pid}'), 120)"
    )
    guest.sh(f"rm -r /run/systemd/system/{UNIT}.d && systemctl daemon-reload && systemctl restart {UNIT}")
    assert_rows(guest, 3000)


def test_rows_survive_stop_and_start(guest):
    guest.client("table.extend(rows(1, 3000, 1000)).size")
    guest.sh(f"systemctl stop {UNIT} rlshm@alice.socket")
    assert (unit_property(guest, "Result"), unit_property(guest, "NFileDescriptorStore")) == ("success", "0")
    guest.sh("systemctl start rlshm@alice.socket")  # the client's next call starts the service
    guest.client("table.extend(rows(1, 4000, 1000)).size")
    assert_rows(guest, 5000)
    assert guest.client("rlshm.status()['restarts'], weights.version, len(stored(spilled).ids)") == (
        0,
        7,
        30_000,
    )
    assert {1: 5, "huge": True} in pages_by_node(guest)


def test_the_user_units_work_too(guest):
    systemctl = "runuser -u bob -- env XDG_RUNTIME_DIR=/run/user/1001 systemctl --user"
    guest.sh(f"loginctl enable-linger bob && systemctl start user@1001 && {systemctl} start rlshm.socket")
    guest.run("bob = client_of(1001)")
    guest.client("table = rlshm.attach('his').table('replay', 100); table.extend(rows(1, 0, 50))", "bob")
    assert guest.client("table.handle", "bob") == "rlshm:/run/user/1001/rlshm.socket#his/replay"
    for verb, restarts in [("restart", 1), ("stop", 0)]:
        guest.sh(f"{systemctl} {verb} rlshm.service")
        assert guest.client("len(stored(table).ids), rlshm.status()['restarts']", "bob") == (50, restarts)


def test_a_finished_checkpoint_survives_killing_the_machine(machine, guest):
    guest.sh("sync -f /")  # the installation, but not the NVMe disk
    guest.client("table.extend(rows(1, 5000, 1000)); job.checkpoint('last'); table.extend(rows(1, 6000, 10))")
    guest.kill()
    guest = machine.boot()
    guest.run("alice = client_of(1000)")
    guest.client(f"table, spilled = (rlshm.open('{HANDLE}/' + name) for name in ('replay', 'spilled'))")
    assert_rows(guest, 6000)
    assert guest.client("len(stored(spilled).ids)") == 30_000
    assert "checkpoint last" in guest.sh("runuser -u alice -- rlshm verify /nvme/alice")


def test_removing_the_package_stops_the_service_and_keeps_the_checkpoints(guest):
    guest.sh("dpkg -r rlshm")
    assert unit_property(guest, "ActiveState") == "inactive" and guest.sh(
        "ls /nvme/alice/jobs/*/checkpoint-*/manifest"
    )
