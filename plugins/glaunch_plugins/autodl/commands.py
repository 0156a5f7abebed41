"""`glaunch autodl`."""

from dataclasses import asdict

import click

import glaunch
from glaunch_plugins.autodl.fleet import Fleet
from glaunch_plugins.autodl.pool_commands import pool
from glaunch_plugins.autodl.printing import json_option, print_json, print_rows
from glaunch_plugins.autodl.reconcile import reconcile_and_warn
from glaunch_plugins.autodl.settings import Settings
from glaunch_plugins.autodl.standin.command import stand_in


@click.group(commands=[pool, stand_in])
def autodl() -> None:
    """Look after the GPU instances rented from AutoDL."""


@autodl.command()
@json_option
@click.pass_obj
def balance(settings: Settings, as_json: bool) -> None:
    """Show the account's money, in yuan."""
    money = _reconciled(settings).cloud.balance()
    if as_json:
        print_json(money)
    else:
        rows = [
            (name.title(), amount if amount is None else f"{amount:.2f} yuan")
            for name, amount in money.items()
        ]
        glaunch.print_table(None, rows)


@autodl.command()
@json_option
@click.pass_obj
def gpus(settings: Settings, as_json: bool) -> None:
    """List the values for autodl.gpu."""
    print_rows("gpus", _reconciled(settings).cloud.gpus(), as_json)


@autodl.command()
@json_option
@click.pass_obj
def images(settings: Settings, as_json: bool) -> None:
    """List the values for autodl.image."""
    print_rows("images", _reconciled(settings).cloud.images(), as_json)


@autodl.command("list")
@json_option
@click.pass_obj
def list_instances(settings: Settings, as_json: bool) -> None:
    """List every instance in the account, also those not in the pool."""
    fleet = _reconciled(settings)
    states = {record.id: record.state for record in fleet.ledger.read().values()}
    rows = [{**asdict(row), "pool": states.get(row.id)} for row in fleet.cloud.instances()]
    print_rows("instances", rows, as_json)


def _reconciled(settings: Settings) -> Fleet:
    fleet = Fleet.of(settings)
    reconcile_and_warn(fleet)
    return fleet
