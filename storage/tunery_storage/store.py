"""All of storage behind one object."""

import contextlib
import shutil
from typing import Any

from tunery.documents import Calibration, Pin, Samples
from tunery.errors import UnavailableError
from tunery.scratch import sweep
from tunery_common.full_disk import disk_full
from tunery_common.settings import Settings
from tunery_storage import tables
from tunery_storage.blobs import open_blobs
from tunery_storage.builds import Builds
from tunery_storage.database import Database
from tunery_storage.deliveries import Deliveries
from tunery_storage.files import Files
from tunery_storage.fingerprints import Fingerprints
from tunery_storage.jobs import Jobs
from tunery_storage.leases import Leases
from tunery_storage.migrations import migrate
from tunery_storage.models import Models
from tunery_storage.offers import Offers
from tunery_storage.ownership import Ownership
from tunery_storage.privacy import prepare_home
from tunery_storage.record_admin import RecordAdmin
from tunery_storage.records import Records
from tunery_storage.releases import Releases
from tunery_storage.tokens import Tokens
from tunery_storage.uploads import Uploads
from tunery_storage.workers import Workers

_LEAST_ROOM = 8 * 2**20


def open_database(settings: Settings, processes: int = 1) -> Database:
    """It creates or migrates it."""
    prepare_home(settings)
    migrate(database := Database(settings.database_url, processes))
    with contextlib.suppress(UnavailableError):  # On a full disk, it can still be read.
        database.note_use()
    return database


class Store:
    """Opening it creates or migrates the database, and refuses another database's blobs."""

    def __init__(self, settings: Settings, processes: int = 1) -> None:
        """An API replica's `processes` share out its connections to the database."""
        self.settings = settings
        self.database = open_database(settings, processes)
        self.blobs = open_blobs(settings)
        self.ownership = Ownership(self.database, self.blobs, settings.storage_url)
        with contextlib.suppress(UnavailableError):  # Writing or removing a blob asks again.
            self.ownership.confirm()
        self.files = Files(self.database, self.blobs, self.ownership)
        self.models = Models(self.database)
        self.samples = Uploads(self.database, tables.samples, Samples)
        self.pins = Uploads(self.database, tables.pins, Pin)
        self.calibrations = Uploads(self.database, tables.calibrations, Calibration)
        self.uploads: list[Uploads[Any]] = [self.models, self.samples, self.pins, self.calibrations]
        self.fingerprints = Fingerprints(self.database)
        self.jobs = Jobs(self.database, self.uploads)
        self.leases = Leases(self.database, settings.lease_s, settings.attempts)
        self.offers = Offers(self.database, settings.lease_s)
        self.releases = Releases(self.database)
        self.deliveries = Deliveries(self.database)
        self.records = Records(self.database)
        self.record_admin = RecordAdmin(self.database)
        self.builds = Builds(self.database, self.records, self.files)
        self.workers = Workers(self.database)
        self.tokens = Tokens(self.database)
        self.sweep()

    def sweep(self) -> None:
        """Remove the temporary files of this machine's processes that were killed."""
        sweep(self.settings.scratch)
        self.blobs.sweep()

    def has_room(self) -> bool:
        return shutil.disk_usage(self.settings.scratch).free >= _LEAST_ROOM

    def check_room(self) -> None:
        if not self.has_room():
            raise disk_full()
