"""Compiles kernels with real NVRTC, as CuPy would, and reads the machine code. Needs no device."""

import io
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

from . import real
from .toolchain import installed_file

ARCHITECTURES = ("sm_80", "sm_90")

# A result from NVRTC's own cache would come without the assembler's report.
_REPORT_OPTIONS = ("--ptxas-options=-v", "--no-cache")


class CompileError(Exception):
    """NVRTC refused the source; the message is its log."""


@dataclass(frozen=True)
class CompiledKernel:
    registers: int
    spilled_bytes: int
    local_bytes: int  # the stack frame: spills, and arrays that are indexed at run time
    sass: str

    @property
    def has_128_bit_loads(self) -> bool:
        return re.search(r"\bLDG\.\S*128", self.sass) is not None

    @property
    def has_128_bit_stores(self) -> bool:
        return re.search(r"\bSTG\.\S*128", self.sass) is not None


def compile_kernels(
    source: str, name_expressions: Sequence[str], architecture: str, options: Sequence[str] = ()
) -> dict[str, CompiledKernel]:
    """Compile `source` for one of ARCHITECTURES, and describe each named kernel."""
    cubin, symbols, log = _compile(source, name_expressions, architecture, options)
    listings = _disassemble(cubin)
    return {name: _describe(symbols[name], log, listings) for name in name_expressions}


def _compile(source, name_expressions, architecture, options) -> tuple[bytes, dict[str, str], str]:
    log = io.StringIO()
    with real.active() as cupy:
        compiler, core = cupy.cuda.compiler, cupy._core.core
        options = core.assemble_cupy_compiler_options(tuple(options))
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
        # CuPy memoises this function per device, and so asks for a device.
        unmemoised = compiler._get_arch_for_options_for_nvrtc.__wrapped__
        with mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", unmemoised):
            try:
                cubin, symbols = compiler.compile_using_nvrtc(
                    source,
                    (*options, "-ftz=true", *_REPORT_OPTIONS),
                    architecture.removeprefix("sm_"),
                    name_expressions=name_expressions,
                    log_stream=log,
                )
            except compiler.CompileException as error:
                raise CompileError(str(error)) from None
    return cubin, symbols, log.getvalue()


def _disassemble(cubin: bytes) -> dict[str, str]:
    cuobjdump = installed_file("nvidia-cuda-cuobjdump", "bin/cuobjdump")
    nvdisasm = installed_file("nvidia-cuda-nvdisasm", "bin/nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin + b"\0")  # CuPy drops the last zero byte
        file.flush()
        listing = subprocess.check_output(
            [cuobjdump, "--dump-sass", file.name],
            env={**os.environ, "NVDISASM_PATH": str(nvdisasm.parent)},
            text=True,
        )
    _, *parts = re.split(r"Function : (\w+)", listing)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _describe(symbol: str, log: str, listings: dict[str, str]) -> CompiledKernel:
    local, spilled, registers = re.search(
        rf"Function properties for {symbol}\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
        r".*?Used (\d+) registers",
        log,
        re.DOTALL,
    ).groups()
    return CompiledKernel(int(registers), int(spilled), int(local), listings[symbol])
