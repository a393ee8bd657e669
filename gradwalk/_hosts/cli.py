"""Parse the command line, run the command and return its exit code.

This module does not import torch.
"""

import argparse
import contextlib
import math
import sys
from collections.abc import Sequence

import gradwalk
from gradwalk._debug.report.names import CannotRun, first_line, printable_lines
from gradwalk._hosts import options
from gradwalk._walk.build import BuildError

TASKS = ("causal-lm", "masked-lm", "seq2seq-lm", "image-classification")
DTYPES = ("bfloat16", "float16", "float32")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` gives, and return its exit code."""
    given = _parser().parse_args(argv)
    try:
        if given.command == "run":
            from gradwalk._hosts.run.launch import Launch

            launch = Launch(given)
        elif given.command == "audit":
            from gradwalk._hosts.audit import audit_command

            return audit_command(given)
        elif given.command == "compare":
            from gradwalk._hosts.compare import compare_command

            return compare_command(given)
        else:
            from gradwalk._walk.load import extension

            binaries = (str(each.__file__) for each in extension())
            print(f"gradwalk: ready, using {' and '.join(binaries)}")
            return 0
    except KeyboardInterrupt:
        return 130
    except BuildError as error:
        print(error, file=sys.stderr)
        return 2
    except Exception as error:  # Uncaught, it would exit with 1, which means findings.
        sentence = str(error) if isinstance(error, CannotRun) else first_line(error)
        print(f"gradwalk: {printable_lines(sentence)}", file=sys.stderr)
        return 2
    # This is outside the `try`, so that the program's own errors are not taken for gradwalk's.
    return launch.run()


def _parser() -> argparse.ArgumentParser:
    """Build the parser for `gradwalk` and all its subcommands."""
    summary = (gradwalk.__doc__ or "").partition("\n")[0]
    parser = argparse.ArgumentParser(prog="gradwalk", description=summary)
    parser.add_argument("--version", action="version", version=f"gradwalk {gradwalk.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    reports = argparse.ArgumentParser(add_help=False)
    options.add_for_reports(reports.add_argument)
    options.add_for_files(reports.add_argument)

    run = commands.add_parser(
        "run",
        parents=[reports],
        allow_abbrev=False,
        usage="gradwalk run [options] (SCRIPT | -m MODULE) [ARGS ...]",
        help="run a training program as python would, and watch every step",
    )
    options.add_for_watching(run.add_argument)
    run.add_argument(
        "--record", metavar="FILE", help="record the first steps, for `gradwalk compare`"
    )
    run.add_argument(
        "--tensorboard", metavar="DIR", help="write each step's loss and gradient norms there"
    )
    run.add_argument(
        "--fail-fast",
        action="store_true",
        help="end the program at the first finding that later steps cannot refute",
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments"
    )

    compare = commands.add_parser(
        "compare",
        allow_abbrev=False,
        help="say where two recorded runs first part",
        epilog="Exit codes: 0 they agree, 1 they differ, 2 they cannot be compared.",
    )
    compare.add_argument(
        "reference", metavar="REFERENCE", help="the record of the run that you trust"
    )
    compare.add_argument("candidate", metavar="CANDIDATE", help="the record of the other run")
    compare.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="the relative error to allow (default: by the dtypes, the step and the graph)",
    )
    compare.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="parameters that are not to be compared; may be repeated",
    )
    compare.add_argument(
        "--rename",
        action="append",
        default=[],
        type=_renaming,
        metavar="OLD=NEW",
        help="a part of the names that differs between the runs; may be repeated",
    )
    options.add_for_files(compare.add_argument)

    audit = commands.add_parser(
        "audit",
        parents=[reports],
        allow_abbrev=False,
        help="audit a model, without its weights",
        epilog="Exit codes: 0 clean, 1 findings, 2 could not run.",
    )
    # Print a mistake in the arguments as one line, without the ten lines of the usage.
    audit.error = lambda message: audit.exit(2, f"gradwalk: {message}. See gradwalk audit -h.\n")  # type: ignore[method-assign]
    audit.add_argument(
        "model",
        metavar="MODEL",
        help="a name on the Hub, a folder, a config.json or a PEFT adapter's folder; or "
        "FILE.py:FUNCTION or MODULE:FUNCTION, which returns (model, loss_function)",
    )
    audit.add_argument("--task", choices=TASKS, help="default: the class that the config names")
    audit.add_argument(
        "--lora",
        metavar="TARGETS",
        help="add LoRA to these modules, as in q_proj,v_proj or all-linear",
    )
    audit.add_argument("--base", metavar="MODEL", help="an adapter's base model, if it has moved")
    audit.add_argument(
        "--checkpointing", action="store_true", help="turn on activation checkpointing"
    )
    audit.add_argument(
        "--memory", action="store_true", help="show what is kept for backward, and the peak"
    )
    audit.add_argument("--batch", type=_count, metavar="N", help="samples in the batch")
    audit.add_argument("--tokens", type=_count, metavar="N", help="tokens in each sample")
    audit.add_argument(
        "--dtype", choices=DTYPES, help="of the weights (default: bfloat16, or as they were saved)"
    )
    audit.add_argument("--autocast", choices=DTYPES[:2], help="compute as CUDA's autocast does")
    audit.add_argument(
        "--weights", action="store_true", help="use real weights, and not the meta device"
    )
    audit.add_argument(
        "--trust-remote-code", action="store_true", help="run code that comes with the model"
    )
    plan = audit.add_argument_group("with --memory, a plan for each GPU of a training run")
    plan.add_argument("--optimizer", choices=("adamw", "sgd"), help="default: adamw")
    plan.add_argument("--gpus", type=_count, metavar="N", help="each takes a batch (default: 1)")
    plan.add_argument(
        "--shard",
        choices=("none", "optimizer", "gradients", "full"),
        help="ZeRO's stages 0 to 3 (default: none)",
    )
    plan.add_argument(
        "--gpu-memory",
        type=_gibibytes,
        metavar="GIB",
        help="of one GPU: say whether the step fits, and find the largest batch",
    )

    commands.add_parser("build", help="compile the C++ extension now, not on first use")
    return parser


def _count(text: str) -> int:
    """Parse a whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _renaming(text: str) -> tuple[str, str]:
    """Parse `OLD=NEW` into its two sides."""
    old, sign, new = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OLD=NEW, as in fc2=down")
    return old, new


def _gibibytes(text: str) -> int:
    """Parse a positive number of GiB, and return it in bytes."""
    with contextlib.suppress(ValueError, OverflowError):
        if (size := math.floor(float(text) * 2**30)) > 0:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of GiB, such as 80")
