import pytest

from jaxdef.compiler import program
from jaxdef.compiler.kernels import machine


@pytest.fixture(params=["avx-512", "avx2", "xla"])
def any_machine(request):
    """LLVM splits vectors that the host lacks, so each plan can be checked on any x86-64."""
    machines = {"avx-512": machine.Machine(16, 32, 3), "avx2": machine.Machine(8, 16, 8)}
    if request.param in machines and not machine.host():
        pytest.skip("there are no kernels for this host")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "host", lambda: machines.get(request.param))
        patch.setattr("jaxdef.compiler.kernels.plan._WORTH_A_THREAD", 1)
        program._programs.clear()
        yield
    program._programs.clear()
