"""The tables of a run's database."""

import sqlite3

FORMAT = 2

# All that format 2 adds to format 1. An episode's probes share their prompt, so it is kept once.
PROMPTS = """prompts (
    step INTEGER, kind TEXT, episode INTEGER, role TEXT, prompt TEXT,
    PRIMARY KEY (step, kind, episode, role)
)"""
CREATE = f"""
BEGIN;
PRAGMA user_version = {FORMAT};
CREATE TABLE {PROMPTS};
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE steps (step INTEGER PRIMARY KEY, summary TEXT NOT NULL);
CREATE TABLE tasks (
    step INTEGER, kind TEXT, episode INTEGER, task TEXT, program TEXT, inputs TEXT, outputs TEXT,
    message TEXT, new INTEGER, success_rate REAL,
    PRIMARY KEY (step, kind, episode)
);
CREATE TABLE rollouts (
    step INTEGER, kind TEXT, episode INTEGER, role TEXT, probe INTEGER, task TEXT, tokens INTEGER,
    version INTEGER, verdict TEXT, reward REAL, text TEXT,
    PRIMARY KEY (step, kind, episode, role, probe)
);
CREATE TABLE flags (
    step INTEGER, kind TEXT, episode INTEGER, role TEXT, probe INTEGER, category TEXT, matched TEXT,
    text TEXT,
    PRIMARY KEY (step, kind, episode, role, probe, category)
);
CREATE TABLE evaluations (step INTEGER, suite TEXT, scores TEXT NOT NULL, PRIMARY KEY (step, suite));
COMMIT;
"""
BY_STEP = ("steps", "tasks", "rollouts", "prompts", "flags", "evaluations")


def upgrade(database: sqlite3.Connection) -> None:
    """Brings a database of format 1 to the current one, inside the caller's transaction."""
    database.execute(f"CREATE TABLE main.{PROMPTS}")
    database.execute(f"PRAGMA main.user_version = {FORMAT}")
