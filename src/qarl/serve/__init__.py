"""A policy behind OpenAI's API. One thread speaks HTTP, and another steps the engine for all requests at once."""
