"""Real nginx and PgBouncer on loopback, set up as the manual says."""

from benchmarks.servers import PROGRAMS, Server
from tests.documents import adapted, exported


class Nginx(Server):
    """Its port is known before the service's. Call `lead_to`, and then enter it."""

    def __init__(self, certificate, settings, server):
        """With the manual's script of settings, and its `server` block."""
        super().__init__()
        self._settings, self._server = settings, server
        self._wrapper = self._not_as_root()
        for suffix in (".crt", ".key"):
            (self.folder / f"tls{suffix}").write_bytes(certificate.with_suffix(suffix).read_bytes())
        self.url = self.new_settings()["TUNERY_PUBLIC_URL"]

    def new_settings(self):
        return exported(adapted(self._settings, {"ml.example": f"localhost:{self.port}"}))

    def lead_to(self, service_url):
        ours = {
            "443": f"127.0.0.1:{self.port}",
            "ml.example": "localhost",
            "/etc/tunery": self.folder,
            "http://127.0.0.1:8000": service_url,
        }
        server = adapted(self._server, ours)
        kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
        folders = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        process = "daemon off; master_process off; pid pid; events {}"
        (self.folder / "conf").write_text(
            f"{process} http {{ access_log off; {folders} {server} }}"
        )
        return self

    def _command(self):
        return [*self._wrapper, PROGRAMS / "nginx", "-p", self.folder, "-c", "conf", "-e", "stderr"]


class PgBouncer(Server):
    """It has few sessions, and gives each transaction the next."""

    def __init__(self, postgres):
        super().__init__()
        self._postgres, self._wrapper = postgres, self._not_as_root()
        (self.folder / "users").write_text(f'"tunery" "{postgres.password}"')
        (self.folder / "conf").write_text(
            f"""[databases]
            * = host=127.0.0.1 port={postgres.port}
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {self.port}
            unix_socket_dir =
            auth_type = scram-sha-256
            auth_file = users
            pool_mode = transaction
            default_pool_size = 2
            server_round_robin = 1
            """
        )

    def new_settings(self):
        ports = {f":{self._postgres.port}/": f":{self.port}/"}
        return {name: adapted(url, ports) for name, url in self._postgres.new_settings().items()}

    def _command(self):
        return [*self._wrapper, "pgbouncer", "conf"]
