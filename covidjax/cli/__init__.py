"""The ``covidjax`` command."""


def main() -> None:
    """Run the command line. This is the console script's entry point."""
    from covidjax.cli import commands, runner

    runner.run_program(commands.app)
