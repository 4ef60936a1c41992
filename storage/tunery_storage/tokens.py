"""API tokens. Only their hashes are stored."""

import hashlib
import secrets
import time
from datetime import datetime

from pydantic import BaseModel, Field
from sqlalchemy import func, insert, select, update

from tunery.errors import NotFoundError, validated
from tunery_common.redaction import TOKEN_PREFIX
from tunery_common.roles import Role
from tunery_storage.database import Database
from tunery_storage.tables import tokens


class Token(BaseModel, from_attributes=True):
    id: str
    project: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")
    role: Role
    name: str = Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{0,100}$")
    created_at: datetime
    revoked_at: datetime | None = None


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, project: str, role: str, name: str = "") -> tuple[Token, str]:
        """The token, and its secret, which cannot be had again."""
        columns = {"project": project, "role": role, "name": name}
        token = validated(Token, columns | {"id": (key := secrets.token_hex(6)), "created_at": 0})
        secret = f"{TOKEN_PREFIX}{key}_{secrets.token_hex(24)}"
        row = insert(tokens).values(
            **columns, id=token.id, sha256=_hashed(secret), created_at=time.time()
        )
        with self._database.transaction() as connection:
            return Token.model_validate(connection.execute(row.returning(tokens)).one()), secret

    def find(self, secret: str) -> Token | None:
        query = select(tokens).filter_by(sha256=_hashed(secret), revoked_at=None)
        with self._database.transaction() as connection:
            row = connection.execute(query).first()
        return None if row is None else Token.model_validate(row)

    def were_ever_made(self) -> bool:
        """Revoked ones count, or revoking the last would open the service."""
        with self._database.transaction() as connection:
            return connection.scalar(select(tokens.c.id).limit(1)) is not None

    def listed(self) -> list[Token]:
        with self._database.transaction() as connection:
            rows = connection.execute(select(tokens).order_by(tokens.c.created_at))
            return list(map(Token.model_validate, rows))

    def revoke(self, id_or_secret: str) -> Token:
        token_id = id_or_secret.strip().removeprefix(TOKEN_PREFIX).partition("_")[0]
        change = update(tokens).filter_by(id=token_id).returning(tokens)
        change = change.values(revoked_at=func.coalesce(tokens.c.revoked_at, time.time()))
        with self._database.transaction() as connection:
            row = connection.execute(change).first()
        if row is None:
            message = f"No token has the id {token_id[:12]!r}. See `tunery tokens list`."
            raise NotFoundError("token_not_found", message)
        return Token.model_validate(row)


def _hashed(secret: str) -> str:
    # A secret has 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
