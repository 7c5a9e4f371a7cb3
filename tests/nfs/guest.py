"""Runs a command beside a real NFS server and six real NFS clients: `python guest.py TOOLS COMMAND...`.

They live in a User-Mode Linux guest, which is an ordinary process. It needs no privilege, has no network but its own
loopback, and sees this machine's files without being able to change them. TOOLS is a folder for Debian's packages.
They are unpacked there and not installed, so that no NFS service starts on this machine.

The guest runs this same file as its first process.
"""

import ctypes
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = """user-mode-linux nfs-kernel-server nfs-common rpcbind keyutils kmod iproute2
libbpf1 libevent-core-2.1-7 libkmod2 libmnl0 libnfsidmap1 libnsl2 libwrap0""".split()  # noqa: SIM905
SERVER = "/mnt/server"
# Two mounts are two clients if they share no cache. With version 4 they must differ in their minor version too.
CLIENTS = {
    "nfs4": ("vers=4.1", "vers=4.2"),
    "nfs3": ("vers=3", "vers=3"),
    "nolock": ("vers=3,nolock", "vers=3,nolock"),
}
LONGEST_SECONDS = 1500
POWER_OFF = 0x4321FEDC


def mount_point(kind, number):
    return Path(f"/mnt/{kind}-{number}")


def unpack(tools):
    tools.mkdir(parents=True, exist_ok=True)
    subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=tools, check=True)
    for package in tools.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, tools], check=True)
        package.unlink()
    (tools / "sbin/modprobe").unlink(missing_ok=True)
    (tools / "sbin/modprobe").symlink_to("../bin/kmod")
    (tools / "unpacked").touch()


def build_register_helper(tools):
    source, library = Path(__file__).with_name("whole_registers.c"), tools / "whole_registers.so"
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-Wl,-z,now", source, "-o", library], check=True)
    return library


def boot(tools, command):
    if not (tools / "unpacked").exists():
        unpack(tools)
    with tempfile.TemporaryDirectory(prefix="kcache-nfs-") as folder:
        shared = Path(folder)
        request = {"tools": str(tools), "command": command, "folder": os.getcwd(), "variables": dict(os.environ)}
        (shared / "request").write_text(json.dumps(request))
        start = shlex.join([sys.executable, "-B", os.path.abspath(__file__), "--inside", folder])
        (shared / "init").write_text(f"#!/bin/sh\nexec {start}\n")
        (shared / "init").chmod(0o755)
        subprocess.run(["/sbin/mkfs.ext4", "-q", shared / "disk", "1G"], check=True, capture_output=True)
        kernel = [tools / "usr/bin/linux.uml", "mem=2G", f"uml_dir={folder}", f"ubd0={folder}/disk", "con=null"]
        kernel += ["con0=null,fd:1", "root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro", f"init={folder}/init"]
        # The guest's memory is a file in TMPDIR, and it signals its whole process group when it ends.
        variables = os.environ | {"TMPDIR": "/dev/shm", "LD_PRELOAD": str(build_register_helper(tools))}
        options = {"env": variables, "start_new_session": True, "stdin": subprocess.DEVNULL}
        console = subprocess.run(["timeout", str(LONGEST_SECONDS), *kernel], capture_output=True, **options)
        if (shared / "output").exists():
            sys.stdout.buffer.write((shared / "output").read_bytes())
        if not (shared / "status").exists():
            sys.exit(f"The guest did not finish:\n{(console.stdout + console.stderr)[-3000:].decode(errors='replace')}")
        return int((shared / "status").read_text())


def serve_and_mount(tools, shared):
    folders = [f"{top}/{folder}" for top in ("", tools) for folder in ("usr/sbin", "usr/bin", "sbin", "bin")]
    libraries = f"{tools}/lib/x86_64-linux-gnu:{tools}/usr/lib/x86_64-linux-gnu"

    def run(script):
        subprocess.run(
            ["bash", "-ec", script], env={"PATH": ":".join(folders), "LD_LIBRARY_PATH": libraries}, check=True
        )

    run(f"""
        mount -t proc proc /proc; mount -t sysfs sysfs /sys; mkdir -p /dev/shm
        for folder in /dev/shm /mnt /run /var/lib /var/tmp; do mount -t tmpfs tmpfs $folder; done
        mount -t hostfs -o {shared} hostfs {shared}
        ip link set lo up; hostname guest
        mkdir -p /run/root/lib /run/rpcbind /var/lib/nfs/{{sm,sm.bak,rpc_pipefs,v4recovery}} {SERVER}
        ln -s {tools}/usr/lib/uml/modules /run/root/lib/modules
        modprobe --dirname /run/root --all nfsd nfsv3 nfsv4""")
    # rpcbind wants a user of its own, and the server a list of the network protocols.
    run(f"""
        cp -a /etc /run/etc 2>/dev/null || true; mount --bind /run/etc /etc
        echo '_rpc:x:999:65534::/run/rpcbind:/bin/false' >>/etc/passwd
        touch /var/lib/nfs/{{etab,rmtab,state}}
        mount /dev/ubda {SERVER}; chmod 777 {SERVER}; mount -t nfsd nfsd /proc/fs/nfsd
        rpcbind; rpc.statd --no-notify""")
    # A new server lends no lock for 90 s, unless it is told to wait less.
    for setting in ("fs/nfsd/nfsv4leasetime", "fs/nfsd/nfsv4gracetime", "sys/fs/nfs/nlm_grace_period"):
        Path("/proc", setting).write_text("10\n")
    run(f"""
        exportfs -i -o rw,async,insecure,no_root_squash,no_subtree_check,fsid=0 127.0.0.1:{SERVER}
        rpc.mountd; rpc.nfsd --host 127.0.0.1 4""")
    for kind, pair in CLIENTS.items():
        for number, options in enumerate(pair):
            point, export = mount_point(kind, number), "/" if kind == "nfs4" else SERVER
            run(f"mkdir {point}; mount.nfs 127.0.0.1:{export} {point} -o nosharecache,retry=0,{options}")


def run_inside(shared):
    try:
        request = json.loads((shared / "request").read_text())
        serve_and_mount(request["tools"], shared)
        variables = request["variables"] | {"HOME": "/run", "TMPDIR": "/var/tmp", "PYTHONDONTWRITEBYTECODE": "1"}
        with open(shared / "output", "wb") as output:
            ran = subprocess.run(request["command"], cwd=request["folder"], env=variables, stdout=output, stderr=output)
        (shared / "status").write_text(str(ran.returncode))
    except Exception:
        sys.excepthook(*sys.exc_info())
    os.sync()
    ctypes.CDLL(None).reboot(POWER_OFF)


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        run_inside(Path(sys.argv[2]))
    else:
        sys.exit(boot(Path(sys.argv[1]).absolute(), sys.argv[2:]))
