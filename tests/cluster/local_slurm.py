"""A throwaway SLURM with two nodes on the loopback address, run from one folder.

`running_site` starts two such clusters and the accounting database that QoS and `--clusters` need.
"""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support import wait_until

DAEMON_PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db")
# submitit uses a node's name as the address that ranks meet at.
NODES = ("127.0.0.1", "127.0.0.2")
CPUS = 32
MAX_ARRAY_SIZE = 10


def missing_programs(programs=PROGRAMS):
    return [name for name in programs if not shutil.which(name, path=DAEMON_PATH)]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()


def free_ports(count):
    with ExitStack() as open_sockets:
        return [
            open_sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def _configure(folder, munge, changes):
    controller_port, *node_ports = free_ports(1 + len(NODES))
    settings = {
        "ClusterName": "dccbench",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": controller_port,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        **dict.fromkeys(("SlurmUser", "SlurmdUser"), getpass.getuser()),
        # A requeued job waits for its old credential to expire.
        "AuthInfo": f"socket={munge},cred_expire=5",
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
        # The defaults are 10 s, which a loaded machine can miss.
        "MessageTimeout": 60,
        "BatchStartTimeout": 60,
        "MaxArraySize": MAX_ARRAY_SIZE,
        **changes,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node, port in zip(NODES, node_ports, strict=True):
        (folder / node).mkdir()
        lines.append(
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
            f"CPUs={CPUS} RealMemory=300000 Gres=gpu:v100:2 Features=fast"
        )
    lines += [
        "PartitionName=main Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF MaxTime=2-0",
        "PartitionName=scavenge Nodes=ALL PriorityTier=1",
    ]
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    for index in range(2):
        (folder / f"gpu{index}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu Type=v100 File={folder}/gpu[0-1]\n")


@contextmanager
def _daemon(folder, program, *arguments, **variables):
    with (folder / "daemons.log").open("a") as log:
        process = subprocess.Popen(
            [shutil.which(program, path=DAEMON_PATH), *arguments],
            env={**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), **variables},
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


def _answers(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def _munge(folder):
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    flags = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items()]
    with _daemon(folder, "munged", "--foreground", *flags):
        wait_until((folder / "munge.socket").exists)
        yield folder / "munge.socket"


@contextmanager
def _cluster(folder, munge, **changes):
    _configure(folder, munge, changes)
    here = ("env", f"SLURM_CONF={folder}/slurm.conf")
    with ExitStack() as daemons:
        daemons.enter_context(_daemon(folder, "slurmctld", "-D", "-c"))
        wait_until(lambda: _answers(*here, "scontrol", "ping"))
        for node in NODES:
            daemons.enter_context(_daemon(folder, "slurmd", "-D", "-N", node))
        wait_until(lambda: len(slurm(*here, "sinfo", "-hN", "-pmain", "-tidle").splitlines()) == len(NODES))
        try:
            yield
        finally:
            # Job steps would outlive their node's daemon.
            slurm(*here, "scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not slurm(*here, "squeue", "--noheader"))


@contextmanager
def running_cluster(folder):
    """SLURM_CONF must already name `folder`/slurm.conf, so that no command reaches another cluster."""
    assert os.environ["SLURM_CONF"] == str(folder / "slurm.conf")
    with _munge(folder) as munge, _cluster(folder, munge):
        yield


@contextmanager
def _accounting(folder, munge):
    """Yield the settings that make a cluster use it."""
    user, (port,), database = getpass.getuser(), free_ports(1), folder / "database.socket"
    flags = ("--no-defaults", f"--datadir={folder}/database", f"--user={user}")
    flags += ("--innodb-flush-log-at-trx-commit=0", "--innodb-log-file-size=8M")
    install = [shutil.which("mariadb-install-db", path=DAEMON_PATH), *flags, "--skip-test-db"]
    subprocess.run(install, capture_output=True, check=True)
    (folder / "slurmdbd.conf").touch(mode=0o600)
    (folder / "slurmdbd.conf").write_text(
        f"AuthType=auth/munge\nAuthInfo=socket={munge}\nCommunicationParameters=NoInAddrAny\n"
        f"DbdHost=localhost\nDbdPort={port}\nSlurmUser={user}\nPidFile={folder}/slurmdbd.pid\n"
        f"StorageType=accounting_storage/mysql\nStorageHost=localhost\nStorageUser={user}\n"
    )
    with _daemon(
        folder, "mariadbd", *flags, f"--socket={database}", "--skip-networking", "--skip-grant-tables"
    ):
        wait_until(database.exists)
        with _daemon(folder, "slurmdbd", "-D", MYSQL_UNIX_PORT=str(database)):
            wait_until(lambda: "slurmdbd version" in (folder / "daemons.log").read_text())
            yield {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": "127.0.0.1",
                "AccountingStoragePort": port,
                "AccountingStoragePass": munge,
            }


@contextmanager
def running_site(folder):
    """The local cluster enforces limits. The other is named `remote`. SLURM_CONF is as above."""
    assert os.environ["SLURM_CONF"] == str(folder / "slurm.conf")
    (folder / "remote").mkdir()
    with (
        _munge(folder) as munge,
        _accounting(folder, munge) as shared,
        _cluster(folder, munge, AccountingStorageEnforce="limits,qos", **shared),
        _cluster(folder / "remote", munge, ClusterName="remote", **shared),
    ):
        yield
