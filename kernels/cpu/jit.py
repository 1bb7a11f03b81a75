"""Compiles LLVM IR to object code, caches that on disk, and loads it into the process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from moe_compile.kernels import activation_trace
from moe_compile.kernels.cpu.instruction_set import Processor, get_host_processor

log = logging.getLogger(__name__)

CACHE_DIRECTORY_VARIABLE = "MOE_COMPILE_CACHE_DIR"
_CHECKSUM_SIZE = hashlib.sha256().digest_size

_engines: dict[str, llvm.ExecutionEngine] = {}  # by cache key. An engine owns its code, so none is ever freed
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A fork during a compile would leave the locks of LLVM and Numba held in the child.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def create_target_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(cpu=processor.name, features=processor.features, opt=2, jit=True)


def optimize_module(source: str, exports: Collection[str], machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parse IR, and remove all that `exports` do not use. Loops are left as generated."""
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exports and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def get_cache_directory() -> Path:
    if directory := os.environ.get(CACHE_DIRECTORY_VARIABLE):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moe-compile")


@functools.cache
def _compute_environment_digest() -> str:
    """Return a hash of the generators' source, the compilers' versions and the processor."""
    digest = hashlib.sha256(repr((llvmlite.__version__, importlib.metadata.version("numba"))).encode())
    digest.update(repr(get_host_processor()).encode())
    for path in (*sorted(Path(__file__).parent.glob("*.py")), Path(activation_trace.__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _compute_checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _read_cache(key: str) -> bytes | None:
    try:
        contents = (get_cache_directory() / f"{key}.bin").read_bytes()
    except (OSError, RuntimeError):  # `Path.home` raises the second for a user without a home directory
        return None
    checksum, code = contents[:_CHECKSUM_SIZE], contents[_CHECKSUM_SIZE:]
    return code if checksum == _compute_checksum(key, code) else None


def _write_cache(key: str, code: bytes) -> None:
    try:
        directory = get_cache_directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(dir=directory, suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(_compute_checksum(key, code) + code)
            os.replace(temporary_path, directory / f"{key}.bin")
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary_path)
    except (OSError, RuntimeError) as error:
        log.debug("the compiled CPU kernels are not cached: %s", error)


def _compile_object(generate_source: Callable[[], str], exports: Collection[str]) -> bytes:
    machine = create_target_machine(get_host_processor())
    return machine.emit_object(optimize_module(generate_source(), exports, machine))


def load_functions(variant: object, exports: Sequence[str], generate_source: Callable[[], str]) -> dict[str, int]:
    """Return the address of each exported function. `generate_source` returns LLVM IR, and runs on a cache miss.

    `repr(variant)` must determine the IR, given the source files of this package.
    """
    key = hashlib.sha256(repr((_compute_environment_digest(), variant, exports)).encode()).hexdigest()[:32]
    with _lock:
        if key not in _engines:
            if (code := _read_cache(key)) is None:
                log.debug("compiling the CPU kernels %s", ", ".join(exports))
                # A new thread has none of the caller's tracing hooks, such as Dynamo's frame evaluation.
                with ThreadPoolExecutor(1) as executor:
                    code = executor.submit(_compile_object, generate_source, exports).result()
                _write_cache(key, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine(get_host_processor()))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _engines[key] = engine
        return {name: _engines[key].get_function_address(name) for name in exports}
