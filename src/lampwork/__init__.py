"""Compile PyTorch functions, modules and TorchScript archives to native code."""

from lampwork.runtime.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "set_num_threads"]

from lampwork.errors import CompileError as CompileError
from lampwork.loading import load as load
from lampwork.scripting import freeze as freeze
from lampwork.scripting import script as script
from lampwork import passes as passes
from lampwork import testing as testing
from lampwork.compiling import compile as compile
from lampwork.ir.parser import parse_ir as parse_ir
from lampwork.ir.scanner import ParseError as ParseError
from lampwork.passes import run_pass as run_pass
from lampwork.explanation import explain as explain
from lampwork.errors import GuardFailed as GuardFailed
from lampwork.tracing import trace as trace
from lampwork.tracing import trace_module as trace_module
