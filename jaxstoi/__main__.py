"""The `jaxstoi` command, which `python -m jaxstoi` is too."""

from jaxstoi.cli import app, startup
from jaxstoi.engine.runtime import disable_gpu_preallocation


def main() -> None:
    disable_gpu_preallocation()
    startup.raise_gc_threshold()
    try:
        app(prog_name="jaxstoi")
    except SystemExit as request:
        if isinstance(request.code, int):
            startup.skip_interpreter_teardown(request.code)
        raise


if __name__ == "__main__":
    main()
