"""Markdown tables, printed row by row."""

import click


def print_head(*columns: str) -> None:
    click.echo()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: str) -> None:
    click.echo(f"| {' | '.join(cells)} |")
