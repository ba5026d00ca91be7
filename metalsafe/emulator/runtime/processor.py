"""The processor that an emulated Python sees.

qemu shows a program the host's description of its x86 processor, on which jaxlib's matrix products can segfault.
A file under qemu's root folder takes the place of the host's, so this describes two arm64 cores there.
"""

from pathlib import Path

from .. import build

MODEL = "neoverse-n1"  # XLA aborts on qemu's default processor
_CORE = """\
processor\t: {}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""
_CPUS = "sys/devices/system/cpu"


def make_root(folder: Path) -> None:
    files = {
        "proc/cpuinfo": _CORE.format(0) + _CORE.format(1),
        f"{_CPUS}/possible": "0-1\n",
        f"{_CPUS}/present": "0-1\n",
    }
    for core in range(2):
        facts = {
            "topology/physical_package_id": 0,
            "topology/cluster_cpus_list": core,
            "cache/index2/level": 2,
            "cache/index2/size": "512K",
            "cache/index2/shared_cpu_list": core,
        }
        files |= {f"{_CPUS}/cpu{core}/{name}": f"{fact}\n" for name, fact in facts.items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "lib").symlink_to(build.SYSTEM_ROOT / "lib")
