"""A throwaway SLURM with two nodes on the loopback address, run from one folder."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support import wait_until

DAEMON_PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
# submitit uses a node's name as the address that ranks meet at.
NODES = ("127.0.0.1", "127.0.0.2")
CPUS = 32


def missing_programs():
    return [name for name in PROGRAMS if not shutil.which(name, path=DAEMON_PATH)]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()


def _free_ports(count):
    with ExitStack() as open_sockets:
        return [
            open_sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def _configure(folder):
    controller_port, *node_ports = _free_ports(1 + len(NODES))
    settings = {
        "ClusterName": "dccbench",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": controller_port,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        **dict.fromkeys(("SlurmUser", "SlurmdUser"), getpass.getuser()),
        # A requeued job waits for its old credential to expire.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "GresTypes": "gpu",
        "ReturnToService": 2,
        "KillWait": 5,
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0,bf_interval=1",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node, port in zip(NODES, node_ports, strict=True):
        (folder / node).mkdir()
        lines.append(
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
            f"CPUs={CPUS} RealMemory=300000 Gres=gpu:v100:2"
        )
    lines += [
        "PartitionName=main Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF MaxTime=2-0",
        "PartitionName=scavenge Nodes=ALL PriorityTier=1",
    ]
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    for index in range(2):
        (folder / f"gpu{index}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu Type=v100 File={folder}/gpu[0-1]\n")
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))


@contextmanager
def _daemon(folder, program, *arguments):
    with (folder / "daemons.log").open("a") as log:
        process = subprocess.Popen(
            [shutil.which(program, path=DAEMON_PATH), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def running_cluster(folder):
    """SLURM_CONF must already name `folder`/slurm.conf, so that no command reaches another cluster."""
    assert os.environ["SLURM_CONF"] == str(folder / "slurm.conf")
    _configure(folder)
    munge_files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    with ExitStack() as daemons:
        flags = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in munge_files.items()]
        daemons.enter_context(_daemon(folder, "munged", "--foreground", *flags))
        wait_until((folder / "munge.socket").exists, 30)
        daemons.enter_context(_daemon(folder, "slurmctld", "-D", "-c"))
        wait_until(lambda: subprocess.run(["scontrol", "ping"], capture_output=True).returncode == 0, 30)
        for node in NODES:
            daemons.enter_context(_daemon(folder, "slurmd", "-D", "-N", node))
        wait_until(
            lambda: len(slurm("sinfo", "-hN", "-p", "main", "-t", "idle").splitlines()) == len(NODES), 60
        )
        try:
            yield
        finally:
            # Job steps would outlive their node's daemon.
            slurm("scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not slurm("squeue", "--noheader"), 90)
