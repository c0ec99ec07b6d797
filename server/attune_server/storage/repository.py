"""Queries and updates of sites, rounds and jobs."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, TypedDict, TypeVar, Unpack

from sqlalchemy import Select, delete, func, insert, inspect, select, update

from attune.errors import ArgumentError
from attune.federation.protocol.site_messages import SiteReport
from attune.schema.record import Record
from attune_server.storage.database import Database
from attune_server.storage.entities import Erasure, Round, Site, SiteJob, State
from attune_server.storage.orm import Base, ErasureRow, RoundRow, SiteJobRow, SiteRow, UsedKeyRow

RecordT = TypeVar("RecordT", bound=Record)

_ROW_TYPES: dict[type[Record], type[Base]] = {
    Site: SiteRow,
    Round: RoundRow,
    SiteJob: SiteJobRow,
    Erasure: ErasureRow,
}
_IS_OPEN = SiteJobRow.state.in_([state for state in State if state.is_open])


class SiteChanges(TypedDict, total=False):
    last_seen: datetime
    software: str
    protocol_version: int
    clock_skew_seconds: float
    last_sequence: int
    latest_round: int | None
    report: SiteReport


class Repository:
    """A `find_` method returns None if there is no match. Site names are case-insensitive in `find_site`."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def transaction(self) -> AbstractContextManager[object]:
        return self.database.transaction()

    def _fetch_all(self, record_class: type[RecordT], query: Select[Any]) -> list[RecordT]:
        with self.database.connect() as connection:
            return [record_class.model_validate(dict(row)) for row in connection.execute(query).mappings()]

    def _fetch_first(self, record_class: type[RecordT], query: Select[Any]) -> RecordT | None:
        return next(iter(self._fetch_all(record_class, query.limit(1))), None)

    def _fetch_integer(self, query: Select[Any]) -> int:
        with self.database.connect() as connection:
            return connection.scalar(query) or 0

    def save(self, record: Site | Round | SiteJob | Erasure) -> None:
        """Insert `record`, or replace the one with the same primary key."""
        row_type, values = _ROW_TYPES[type(record)], dict(record)
        has_key = [column == values[column.name] for column in inspect(row_type).primary_key]
        with self.database.transaction() as connection:
            if not connection.execute(update(row_type).where(*has_key), values).rowcount:
                connection.execute(insert(row_type), values)

    def update_site(self, name: str, **changes: Unpack[SiteChanges]) -> None:
        """An erased site stays unchanged: one of its calls may have been in progress during the erasure."""
        is_match = (SiteRow.name == name) & (SiteRow.enrollment_status != "erased")
        with self.database.transaction() as connection:
            connection.execute(update(SiteRow).where(is_match).values(dict(changes)))

    def increment_sequence(self, site_name: str) -> int:
        """Return the sequence number for the site's next request, after persisting it."""
        with self.transaction():
            sequence = 1 + self._fetch_integer(select(SiteRow.last_sequence).where(SiteRow.name == site_name))
            self.update_site(site_name, last_sequence=sequence)
        return sequence

    def mark_restored(self, site_name: str | None = None) -> None:
        """Record that one site, or every site for None, may have progressed beyond this database."""
        with self.database.transaction() as connection:
            for site in self.list_enrolled_sites():
                if site_name in (None, site.name):
                    self.update_site(site.name, latest_round=None)
                    open_jobs = update(SiteJobRow).where(_IS_OPEN, SiteJobRow.site == site.name)
                    connection.execute(open_jobs.values(is_restored=True))

    def mark_key_used(self, key: str) -> bool:
        """Record a public key. Return False if any site has registered it before."""
        with self.database.transaction() as connection:
            return connection.execute(insert(UsedKeyRow).prefix_with("OR IGNORE"), {"key": key}).rowcount == 1

    def list_sites(self) -> list[Site]:
        return self._fetch_all(Site, select(SiteRow).order_by(SiteRow.name))

    def list_enrolled_sites(self) -> list[Site]:
        return [site for site in self.list_sites() if site.is_enrolled]

    def count_enrolled_sites(self) -> int:
        return self._fetch_integer(select(func.count()).where(SiteRow.enrollment_status == "enrolled"))

    def list_erasures(self, site_name: str | None = None) -> list[Erasure]:
        """Return the erasures of one site or of all, oldest first."""
        query = select(ErasureRow).order_by(ErasureRow.time)
        return self._fetch_all(Erasure, query if site_name is None else query.filter_by(site=site_name))

    def find_site(self, name: str) -> Site | None:
        return self._fetch_first(Site, select(SiteRow).where(SiteRow.name == name))

    def find_site_by_node_key(self, node_key: str) -> Site | None:
        """Find an enrolled site."""
        site = self._fetch_first(Site, select(SiteRow).where(SiteRow.node_key == node_key))
        return site if site and site.is_enrolled else None

    def list_rounds(self) -> list[Round]:
        return self._fetch_all(Round, select(RoundRow).order_by(RoundRow.id))

    def list_open_rounds(self) -> list[Round]:
        is_open = RoundRow.id.in_(select(SiteJobRow.round).where(_IS_OPEN))
        return self._fetch_all(Round, select(RoundRow).where(is_open).order_by(RoundRow.id))

    def get_latest_round_id(self) -> int:
        """Return 0 if there is no round."""
        return self._fetch_integer(select(func.max(RoundRow.id)))

    def get_round(self, round_id: int | None = None) -> Round:
        """Return the given round, or the latest for None. Raises `ArgumentError` if it does not exist."""
        latest_id = self.get_latest_round_id()
        if not latest_id:
            raise ArgumentError("There is no round yet. Start one with `attune round start`.")
        round_id = latest_id if round_id is None else round_id
        query = select(RoundRow).where(RoundRow.id == round_id)
        if 1 <= round_id <= latest_id and (round_ := self._fetch_first(Round, query)):
            return round_
        raise ArgumentError(f"There is no round {round_id}. The latest is {latest_id}.")

    def list_jobs(self, round_id: int) -> list[SiteJob]:
        return self._fetch_all(
            SiteJob, select(SiteJobRow).filter_by(round=round_id).order_by(SiteJobRow.site)
        )

    def list_site_jobs(self, site_name: str) -> list[SiteJob]:
        """Return a site's jobs, oldest round first."""
        return self._fetch_all(
            SiteJob, select(SiteJobRow).filter_by(site=site_name).order_by(SiteJobRow.round)
        )

    def list_jobs_with_evaluation_request(self, site_name: str) -> list[SiteJob]:
        query = select(SiteJobRow).filter_by(site=site_name).where(SiteJobRow.evaluation_request.is_not(None))
        return self._fetch_all(SiteJob, query.order_by(SiteJobRow.round))

    def delete_site_jobs(self, site_name: str) -> None:
        with self.database.transaction() as connection:
            connection.execute(delete(SiteJobRow).filter_by(site=site_name))

    def find_job(self, round_id: int, site_name: str) -> SiteJob | None:
        return self._fetch_first(SiteJob, select(SiteJobRow).filter_by(round=round_id, site=site_name))

    def list_open_jobs(self, site_name: str | None = None) -> list[SiteJob]:
        """Return the open jobs of one site or of all, oldest round first."""
        query = select(SiteJobRow).where(_IS_OPEN).order_by(SiteJobRow.round, SiteJobRow.site)
        return self._fetch_all(SiteJob, query if site_name is None else query.filter_by(site=site_name))

    def find_active_job(self, site_name: str) -> SiteJob | None:
        """Find the job that the site works on now, which is its oldest open one."""
        return next(iter(self.list_open_jobs(site_name)), None)

    def find_latest_job(self, site_name: str, states: Iterable[State] = State) -> SiteJob | None:
        query = select(SiteJobRow).where(SiteJobRow.site == site_name, SiteJobRow.state.in_(list(states)))
        return self._fetch_first(SiteJob, query.order_by(SiteJobRow.round.desc()))

    def count_open_jobs(self) -> int:
        return self._fetch_integer(select(func.count()).where(_IS_OPEN))
