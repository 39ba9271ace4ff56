"""Keeps what a job draws on, and lets later jobs find the ended ones that are like them."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("earlier", sa.Text(), nullable=True))
    op.add_column("jobs", sa.Column("family", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("entry", sa.JSON(none_as_null=True), nullable=True))
    op.create_index("ix_jobs_family", "jobs", ["family"])
