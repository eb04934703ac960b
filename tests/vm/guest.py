"""A QEMU machine with systemd, an NVMe disk, two NUMA nodes and a hugetlb pool, and the .deb to install."""

import os
import shutil
import subprocess
from pathlib import Path

from processes import BUILD, ROOT, Remote

# Runs tests/support/processes.py as root on the second serial port, for the test to send code to.
AGENT = """[Unit]
After=multi-user.target
[Service]
Environment=PYTHONPATH=/opt/rlshm/build/python:/opt/rlshm/tests/support LD_LIBRARY_PATH=/opt/rlshm/agent
ExecStart=/bin/sh -c 'exec </dev/ttyS1 >/dev/ttyS1; stty raw -echo; printf !; exec python3 -m processes'
StandardError=journal+console
"""

ASSEMBLE = """
mkdir root && tar -xf "$GUEST_ROOT" -C root && cp -r extra/. root
mke2fs -q -t ext4 -d root root.img 2G && mke2fs -q -t ext4 nvme.img 2G
cp root/boot/vmlinuz-* kernel && cp root/boot/initrd.img-* initrd && rm -rf root
"""

IN_GUEST = """
import subprocess
from processes import Remote, eventually

def sh(command):
    done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout.strip()

def client_of(uid):
    process = Remote(None)
    process.run(f"os.setgid({uid}); os.setuid({uid})")
    return process

del os.environ["LD_LIBRARY_PATH"]  # clients use the library that the package installs
"""


def make_disks(directory):
    extra = directory / "extra"
    shutil.copytree(
        BUILD / "python/rlshm", extra / "opt/rlshm/build/python/rlshm", ignore=shutil.ignore_patterns("bin")
    )
    shutil.copytree(BUILD / "lib", extra / "opt/rlshm/agent")
    shutil.copytree(ROOT / "tests/support", extra / "opt/rlshm/tests/support")
    shutil.copy(max((BUILD / "deb").glob("*.deb"), key=os.path.getmtime), extra / "opt/rlshm/rlshm.deb")
    units = extra / "etc/systemd/system"
    (units / "multi-user.target.wants").mkdir(parents=True)
    (units / "agent.service").write_text(AGENT)
    (units / "multi-user.target.wants/agent.service").symlink_to("../agent.service")
    (extra / "nvme").mkdir()
    (extra / "etc/fstab").write_text("/dev/nvme0n1 /nvme ext4 defaults 0 2\n")
    subprocess.run(
        ["fakeroot", "sh", "-ec", ASSEMBLE],
        cwd=directory,
        check=True,
        env=os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin"},
    )


class Guest(Remote):
    """`run` evaluates code there, where `sh` runs a command and `client_of` starts a user's process."""

    patience_s = 300

    def __init__(self, directory: Path):
        machine = """
            -accel tcg -cpu max -smp 2 -m 2G -nic none -display none -monitor none -no-reboot
            -object memory-backend-ram,id=m0,size=1G -numa node,nodeid=0,cpus=0,memdev=m0
            -object memory-backend-ram,id=m1,size=1G -numa node,nodeid=1,cpus=1,memdev=m1
            -drive file=root.img,format=raw,if=virtio
            -drive file=nvme.img,format=raw,if=none,id=nvme -device nvme,drive=nvme,serial=rlshm
            -chardev file,id=console,path=console.log,append=on -serial chardev:console
            -chardev stdio,id=agent,signal=off -serial chardev:agent -kernel kernel -initrd initrd
        """
        kernel = "root=/dev/vda rw console=ttyS0 hugepages=64 panic=-1"
        self.process = subprocess.Popen(
            ["qemu-system-x86_64", *machine.split(), "-append", kernel],
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def await_boot(self):
        assert not self.is_busy(self.patience_s) and self.process.stdout.read(1) == b"!", "see console.log"
        self.run(IN_GUEST)

    def sh(self, command):
        return self.run("sh(command)", command=command)

    def client(self, code, name="alice"):
        return self.run(f"{name}.run(passed)", passed=code)
