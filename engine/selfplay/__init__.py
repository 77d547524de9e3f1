"""The algorithm: task kinds, prompts, gates, rewards, advantages and buffers. No torch, HTTP or SQL."""
