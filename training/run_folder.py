"""The folder that a run writes to: whose it is, and whether the run may resume there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dermray.errors import StorageError, UserError
from dermray.model.folder import SPEC_FILE
from dermray.storage.lease import LOCK, MANIFEST, LeaseLostError, lease_on
from dermray.storage.locations import Location
from dermray.training.recipe import Recipe

RECIPE_FILE = "recipe.json"
_DATA_FILE = "data.fingerprint"
_WORK = "_training"


@dataclass(frozen=True)
class RunFolder:
    location: Location

    def checkpoint(self, fold: int) -> Location:
        return self.location / _WORK / f"checkpoint-{fold}.pt"

    def tensorboard(self, fold: int) -> Location:
        return self.location / "tensorboard" / f"fold-{fold}"

    @property
    def out_of_fold(self) -> Location:
        return Location(f"{self.location}-out-of-fold")

    @property
    def is_finished(self) -> bool:
        return (self.location / SPEC_FILE).exists()

    def check_settings(self, recipe: Recipe) -> None:
        """Refuse a folder that holds anything but a run with these settings."""
        if not (self.location / _DATA_FILE).exists():
            require_empty(self.location, but=(f"{_WORK}/{LOCK}", f"{_WORK}/{MANIFEST}"))
            if recipe.folds:
                require_empty(self.out_of_fold)
        elif self._holds_work():
            stored = Recipe.model_validate_json((self.location / RECIPE_FILE).read_bytes())
            settings = stored.model_dump(exclude_unset=True).items()
            if changed := [f"{key}={was}" for key, was in settings if was != getattr(recipe, key)]:
                raise self._refusal(f"other settings ({', '.join(changed)})")

    @contextmanager
    def locked(self) -> Iterator[Callable[[], None]]:
        """Keep other runs out, and yield a check that none has taken over since.

        Afterwards, only checkpoints that can be resumed from remain.
        """
        work = self.location / _WORK
        lease = lease_on(work)
        lease.acquire()
        try:
            yield lease.confirm
        finally:
            with suppress(LeaseLostError, StorageError):  # tidying must not hide how the run ended
                if self.is_finished or not self._holds_work():
                    lease.confirm()
                    for entry in list(work.walk()):
                        (work / entry.path).delete()
            with suppress(StorageError):
                lease.release()
            if work.is_local:  # only now, as NFS keeps the name of a file that is open
                for folder in [*sorted(work.path.rglob("*"), reverse=True), work.path]:
                    with suppress(OSError):
                        folder.rmdir()

    def claim(self, recipe: Recipe, data_fingerprint: str) -> None:
        mark = self.location / _DATA_FILE
        if mark.exists() and self._holds_work() and mark.read_bytes().decode() != data_fingerprint:
            raise self._refusal("other images, labels, metadata or init")
        mark.write_bytes(data_fingerprint.encode())
        (self.location / RECIPE_FILE).write_bytes(recipe.model_dump_json(indent=1).encode())

    def _holds_work(self) -> bool:
        """A run that failed before its first checkpoint has nothing to protect."""
        work = (self.location / _WORK).walk()
        return self.is_finished or any(entry.path.startswith("checkpoint-") for entry in work)

    def _refusal(self, difference: str) -> UserError:
        state = "a model trained" if self.is_finished else "an unfinished run"
        return UserError(f"{self.location} holds {state} with {difference}. Choose a new --out.")


def require_empty(folder: Location, but: tuple[str, ...] = ()) -> None:
    """Hidden files do not count, nor do those in `but`."""
    if folder.entry() or any(not entry.path.startswith((".", *but)) for entry in folder.walk()):
        raise UserError(f"{folder} is not empty. Name a new or empty folder to write to.")
