"""Reaches one server: connections, calls, sessions and transfers. Not a public interface."""
