"""Run the command line in this process, and parse its output."""

import io

import pandas as pd
from typer.testing import CliRunner

from jaxstoi.cli import app


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def parse_table(result):
    return pd.read_csv(io.StringIO(result.stdout))
