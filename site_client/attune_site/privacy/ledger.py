"""The site's privacy budget.

One atomic write to `privacy.json` stores a charge together with the noised bytes that it pays for, so that a
repeated release sends the same bytes. Each charge is then copied to the audit log, before anything is sent.
The spent budget is the union of both, so the loss of either does not reset it.
"""

import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from filelock import FileLock
from pydantic import AwareDatetime, Field

from attune.errors import StorageError
from attune.federation.protocol.messages import BudgetState
from attune.privacy.accountant import (
    EVALUATION_FRACTION,
    ROUND_FRACTION,
    compute_epsilon,
    compute_noise_multiplier,
)
from attune.schema.json_store import load_record, save_record
from attune.schema.record import Record
from attune.utils.clock import get_utc_now
from attune.utils.hashing import compute_sha256
from attune_site.policy import Policy
from attune_site.state_directory import SiteDirectory

CHARGE_EVENT = "budget charged"
ReleaseKind = Literal["update", "evaluation"]
_FRACTIONS: dict[ReleaseKind, float] = {"update": ROUND_FRACTION, "evaluation": EVALUATION_FRACTION}


class BudgetUnknownError(StorageError):
    """Neither the ledger nor the audit log is intact. The budget then counts as used up."""


class Charge(Record):
    """The cost of one noised release."""

    id: str
    # Identifies what was released, so that a repeated request finds it.
    key: str
    kind: ReleaseKind
    round: int
    time: AwareDatetime
    noise_multiplier: float = Field(gt=0)
    # Of the released bytes.
    sha256: str


class LedgerState(Record):
    """The content of `privacy.json`."""

    version: Literal[1] = 1
    charges: tuple[Charge, ...] = ()
    # The released bytes in base64, by `Charge.id`.
    contents: dict[str, str] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Release:
    content: bytes
    noise_multiplier: float


_compute_epsilon_cached = lru_cache(maxsize=8)(compute_epsilon)


def _compute_budget(charges: Sequence[Charge], policy: Policy) -> BudgetState:
    spent = _compute_epsilon_cached(tuple(charge.noise_multiplier for charge in charges), policy.delta)
    return BudgetState(epsilon_spent=spent, epsilon_budget=policy.epsilon_budget, delta=policy.delta)


def _fits_budget(charges: Sequence[Charge], noise_multiplier: float, policy: Policy) -> bool:
    multipliers = (*(charge.noise_multiplier for charge in charges), noise_multiplier)
    return _compute_epsilon_cached(multipliers, policy.delta) <= policy.epsilon_budget


def _find_release(state: LedgerState, key: str) -> Release | None:
    for charge in state.charges:
        with suppress(KeyError, ValueError):
            if (
                charge.key == key
                and compute_sha256(content := b64decode(state.contents[charge.id])) == charge.sha256
            ):
                return Release(content, charge.noise_multiplier)
    return None


class PrivacyLedger:
    """Charges releases to the budget. Several threads and processes can use it at once."""

    def __init__(self, home: SiteDirectory) -> None:
        self._path, self._audit_log = home.privacy_ledger_file, home.open_audit_log()
        self._lock = FileLock(home.root / "privacy.lock", mode=0o600)

    def get_budget(self, policy: Policy) -> BudgetState:
        try:
            return _compute_budget(self.load_state().charges, policy)
        except BudgetUnknownError:
            return _compute_budget((), policy).replace(epsilon_spent=policy.epsilon_budget)

    def get_noise_multiplier(self, kind: ReleaseKind, policy: Policy) -> float | None:
        """Return the multiplier for a new release, or None if the remaining budget does not cover one."""
        with suppress(BudgetUnknownError):
            if policy.epsilon_budget:
                multiplier = compute_noise_multiplier(policy.epsilon_budget, policy.delta, _FRACTIONS[kind])
                return multiplier if _fits_budget(self.load_state().charges, multiplier, policy) else None
        return None

    def find_release(self, key: str) -> Release | None:
        """Return what was charged under `key`. If those bytes are lost, another release needs another charge."""
        with suppress(BudgetUnknownError):
            return _find_release(self.load_state(), key)
        return None

    def charge_release(
        self, key: str, kind: ReleaseKind, round_number: int, release: Release, policy: Policy
    ) -> Release | None:
        """Charge and store `release`, unless `key` already has one.

        Args:
            key: Identifies the release across retries and restarts.
            kind: What is released.
            round_number: The round that it belongs to.
            release: The noised bytes, and the multiplier of their noise.
            policy: The budget.

        Returns:
            The release to send, or None if the remaining budget does not cover it.
        """
        with self._lock:
            state = self.load_state()
            if earlier := _find_release(state, key):
                return earlier
            if not _fits_budget(state.charges, release.noise_multiplier, policy):
                return None
            charge = Charge(
                id=secrets.token_hex(16),
                key=key,
                kind=kind,
                round=round_number,
                time=get_utc_now(),
                noise_multiplier=release.noise_multiplier,
                sha256=compute_sha256(release.content),
            )
            contents = state.contents | {charge.id: b64encode(release.content).decode()}
            save_record(LedgerState(charges=(*state.charges, charge), contents=contents), self._path)
            self._audit_charges((*state.charges, charge), policy)
        return release

    def confirm_charge(self, content: bytes, policy: Policy) -> None:
        """Check that `content` was charged, also in the audit log if a crash prevented that. Call it before sending.

        Raises:
            StorageError: No charge covers `content`.
        """
        with self._lock:
            charges = self.load_state().charges
            if compute_sha256(content) not in {charge.sha256 for charge in charges}:
                raise StorageError(f"{self._path} has no charge for this result, so it was not sent.")
            self._audit_charges(charges, policy)

    def _audit_charges(self, charges: Sequence[Charge], policy: Policy) -> None:
        audited = self._read_audited_charges()
        for count, charge in enumerate(charges, 1):
            if charge.id not in audited:
                self._audit_log.append(
                    CHARGE_EVENT, charge=charge, privacy=_compute_budget(charges[:count], policy)
                )

    def discard_releases(self, is_selected: Callable[[Charge], bool]) -> None:
        """Remove the bytes of the selected charges, so that they are not sent again. The charges stay."""
        with self._lock, suppress(BudgetUnknownError):
            state = self.load_state()
            ids = {charge.id for charge in state.charges if is_selected(charge)}
            contents = {charge_id: text for charge_id, text in state.contents.items() if charge_id not in ids}
            save_record(state.replace(contents=contents), self._path)

    def load_state(self) -> LedgerState:
        """Return the ledger, completed from the audit log.

        Raises:
            BudgetUnknownError: The ledger is missing or damaged, and the audit log does not verify.
        """
        with self._lock:
            try:
                stored = load_record(LedgerState, self._path)
            except (FileNotFoundError, StorageError):
                stored = None
                self._verify_audit_log()
            # The signed copy of a charge overrides the ledger's.
            state = stored or LedgerState()
            charges = {charge.id: charge for charge in state.charges} | self._read_audited_charges()
            if (state := state.replace(charges=tuple(charges.values()))) != stored:
                with suppress(OSError, StorageError):  # `status` must work on a full disk
                    save_record(state, self._path)
            return state

    def _verify_audit_log(self) -> None:
        try:
            self._audit_log.verify()
        except (FileNotFoundError, StorageError) as error:
            raise BudgetUnknownError(
                f"{self._path} is missing or damaged, and the audit log does not verify ({error}). "
                "The privacy budget counts as used up until one of them is restored."
            ) from None

    def _read_audited_charges(self) -> dict[str, Charge]:
        charges = (Charge(**entry.details["charge"]) for entry in self._audit_log.find_entries(CHARGE_EVENT))
        return {charge.id: charge for charge in charges}
