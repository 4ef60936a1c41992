"""All of storage behind one object."""

from tunery.errors import InputError
from tunery.settings import Settings
from tunery.types import Model, Pin, Samples
from tunery_storage import tables
from tunery_storage.blobs import open_blobs
from tunery_storage.builds import Builds
from tunery_storage.database import Database
from tunery_storage.jobs import Jobs
from tunery_storage.leases import Leases
from tunery_storage.record_keeping import RecordKeeping
from tunery_storage.records import Records
from tunery_storage.uploads import Uploads
from tunery_storage.workers import Workers


class Store:
    """Opening it creates or migrates the database."""

    def __init__(self, settings: Settings) -> None:
        try:
            settings.scratch.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"TUNERY_HOME ({settings.home}) cannot be used: {error.strerror}."
            raise InputError("invalid_setting", message) from error
        self.settings = settings
        self.blobs = open_blobs(settings)
        self.database = Database(settings.database_url)
        self.database.migrate(settings.home / "migrate.lock")
        self.models = Uploads(self.database, tables.models, Model)
        self.samples = Uploads(self.database, tables.samples, Samples)
        self.pins = Uploads(self.database, tables.pins, Pin)
        self.jobs = Jobs(self.database)
        self.leases = Leases(self.database, settings.lease_s)
        self.records = Records(self.database)
        self.record_keeping = RecordKeeping(self.database)
        self.builds = Builds(self.database, self.records, self.blobs)
        self.workers = Workers(self.database)
