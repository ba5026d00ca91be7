"""In a notebook, warnings and reports name the cell, as IPython's tracebacks do, and not its temporary file."""

import sys

import pytest
from support.children import ON_A_MAC, environment

CELLS = (
    "pass" if ON_A_MAC else "from metalsafe.emulator import device; device.install(depth='nothing')",
    "import jax, jax.numpy as jnp, metalsafe\nmetalsafe.enable()",
    "@jax.jit\ndef spectrum(x):\n    return jnp.linalg.eigvals(x @ x)",
    "result = spectrum(jnp.eye(3))",
    "report = metalsafe.explain(spectrum)(jnp.eye(3))\nprint(report, report._repr_html_(), metalsafe.stats())",
)


def test_a_real_kernel_names_the_cell(tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    folders = dict.fromkeys(("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"), str(tmp_path))
    manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    streams = {"stdout": "", "stderr": ""}

    def collect(message):
        if message["msg_type"] == "stream":
            streams[message["content"]["name"]] += message["content"]["text"]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)  # the sockets are files here, and their full paths could be too long
        manager.start_kernel(env=environment(tmp_path, METALSAFE_PLACEMENT="gpu", **folders))
        client = manager.blocking_client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=300)
            for cell in CELLS:
                reply = client.execute_interactive(cell, output_hook=collect, timeout=300)["content"]
                assert reply["status"] == "ok", reply
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)

    assert "Cell In[3]:3: FallbackWarning: eig at Cell In[3]:3 runs on the CPU" in streams["stderr"]
    assert "return jnp.linalg.eigvals(x @ x)" in streams["stderr"]
    assert streams["stdout"].count("Cell In[3]:3") >= 2
    assert "'filename': 'Cell In[3]'" in streams["stdout"]
    assert "ipykernel_" not in streams["stdout"] + streams["stderr"]
