"""The arguments of `undo` and `redo`, which the CLI and the chat commands share."""

import argparse


def parse_turn_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not the number of a turn")
    return int(text)


def add_turn_argument(parser: argparse.ArgumentParser, help_text: str = "") -> None:
    parser.add_argument("turn", metavar="TURN", nargs="?", type=parse_turn_number, help=help_text)


def add_undo_arguments(parser: argparse.ArgumentParser) -> None:
    add_turn_argument(parser, "default: the newest agent's turn that changed something and is not yet undone")
    parser.add_argument(
        "--path", action="append", default=[], help="only this file or directory (repeatable)"
    )
    add_redo_arguments(parser)


def add_redo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="also replace what has changed since")
    parser.add_argument("--dry-run", action="store_true", help="list the changes without applying them")
