"""Programs that run only inside the sandbox, where each suite's own rules apply.

The engine imports none of them. Where one imports another, it is sent with that one's source in its place.
"""
