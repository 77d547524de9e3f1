"""Programs that run only inside the sandbox, where each suite's own rules apply. Nothing imports them."""
