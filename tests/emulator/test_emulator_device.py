"""The stand-in as a device: how many there are, how it prints, and when it refuses a program."""

import pytest
from support.children import needs_emulator, python, write_script

pytestmark = needs_emulator


@pytest.mark.engine
def test_there_is_one_gpu_however_many_cpu_devices_are_asked_for(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, numpy as np
        print(jax.devices(), jax.local_devices(), jax.device_count(), jax.local_device_count(), len(jax.devices("cpu")))
        x = jax.pmap(lambda row: row + 1)(np.ones((1, 2), np.float32))
        print(*x.devices(), x.tolist(), "METAL" in str(jax.devices("cpu")))
        print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i", backend="cpu")(np.arange(4)))
        """,
    )
    flags = "--xla_force_host_platform_device_count=4"
    run = python("-m", "metalsafe.emulator", "--depth=nothing", script, cwd=tmp_path, XLA_FLAGS=flags)
    assert run.stdout == "[METAL(id=0)] [METAL(id=0)] 1 1 4\nMETAL:0 [[2.0, 2.0]] False\n[6 6 6 6]\n", run.stderr


@pytest.mark.engine
def test_an_invented_refusal_at_the_first_run_comes_at_every_run_and_spares_the_arguments(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, jax.numpy as jnp, numpy as np
        x = jax.device_put(np.float32(0))
        jitted = jax.jit(jnp.sin, donate_argnums=0)
        for function in [jitted.lower(x).compile()] * 2 + [jitted] * 2:
            try:
                function(x)
            except jax.errors.JaxRuntimeError as error:
                print(str(error).splitlines()[0])
        print(jnp.cos(x))
        """,
    )
    run = python("-m", "metalsafe.emulator", "--fault=mps.sin=reject_running", script, cwd=tmp_path)
    assert run.stdout == "INTERNAL: execution failed: unsupported mps.sin\n" * 4 + "1.0\n", run.stderr
