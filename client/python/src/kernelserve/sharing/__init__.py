"""Memory that the client shares with a server on its host. Not a public interface."""
