"""Assembles the FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import optuna
from fastapi import FastAPI

from autotune.protocol import API
from autotune_server import access, errors
from autotune_server.database import Database
from autotune_server.metrics import Metrics
from autotune_server.middleware import Guard
from autotune_server.routes import jobs, operation, results, tokens, workers
from autotune_server.routes.context import Parts
from autotune_server.scheduler import Scheduler
from autotune_server.settings import Settings


def create_app(settings: Settings, admin_token: str) -> FastAPI:
    """Migrates the database at once. The scheduler runs while the application does."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    database = Database(settings)
    scheduler, metrics = Scheduler(database, settings), Metrics(database, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        scheduler.start()
        yield
        scheduler.stop()
        database.close()

    app = FastAPI(title="Autotune", version="1", lifespan=lifespan, redoc_url=None, separate_input_output_schemas=False)
    app.state.parts = Parts(settings, database, scheduler, metrics, access.digest(admin_token))
    app.add_middleware(Guard, requests=metrics.requests)
    errors.install(app)
    for module in (jobs, results, workers, tokens):
        app.include_router(module.router, prefix=API)
    app.include_router(operation.router)
    return app
