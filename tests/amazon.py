"""A stand-in for Amazon S3 with one bucket, which checks each request's host and region.

It is an HTTPS proxy on loopback that forwards nothing, so that clients can use real host names.
"""

import contextlib
import hashlib
import hmac
import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from benchmarks.servers import PROGRAMS

REGIONS = ("us-east-1", "us-west-2", "eu-central-1")


def write_certificate(folder):
    hosts = ["s3.amazonaws.com", *(f"s3.{region}.amazonaws.com" for region in REGIONS)]
    names = ",".join(f"DNS:{host},DNS:*.{host}" for host in hosts)
    command = [PROGRAMS / "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=stand-in"]
    command += ["-addext", f"subjectAltName={names}", "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


@contextlib.contextmanager
def amazon(certificates, bucket, region, secret):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls.load_cert_chain(certificates / "cert.pem", certificates / "key.pem")
    server.bucket, server.region, server.secret, server.objects = bucket, region, secret, {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()
        self.close_connection = False

    def serve(self):
        s3, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        host = self.headers["Host"].removeprefix(f"{s3.bucket}.")
        key = url.path.removeprefix(f"/{s3.bucket}" * (host == self.headers["Host"]))[1:]
        scope = query.get("X-Amz-Credential") or self.headers["Authorization"]
        is_global = host == "s3.amazonaws.com" and s3.region == "us-east-1"
        if host != f"s3.{s3.region}.amazonaws.com" and not is_global:
            self.refuse(301, "PermanentRedirect")
        elif re.search(r"/\d{8}/([^/]*)/s3/", scope)[1] != s3.region:
            self.refuse(400, "AuthorizationHeaderMalformed")
        elif "X-Amz-Signature" in query and query["X-Amz-Signature"] != self.signature(url, query):
            self.refuse(403, "SignatureDoesNotMatch")
        elif not key:
            self.answer(200, b"<ListBucketResult></ListBucketResult>")
        elif self.command == "PUT":
            s3.objects[key] = body
            self.answer(200)
        elif self.command == "DELETE":
            del s3.objects[key]
            self.answer(204)
        elif key not in s3.objects:
            self.refuse(404, "NoSuchKey")
        else:
            self.answer(200, s3.objects[key])

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def signature(self, url, query):
        """Of a link, by Signature Version 4."""
        pairs = sorted(pair for pair in url.query.split("&") if "X-Amz-Signature" not in pair)
        host = f"host:{self.headers['Host']}\n"
        request = "\n".join(["GET", url.path, "&".join(pairs), host, "host", "UNSIGNED-PAYLOAD"])
        scope = query["X-Amz-Credential"].partition("/")[2]
        digest = hashlib.sha256(request.encode()).hexdigest()
        signed = f"AWS4{self.server.secret}".encode()
        for part in (
            *scope.split("/"),
            f"AWS4-HMAC-SHA256\n{query['X-Amz-Date']}\n{scope}\n{digest}",
        ):
            signed = hmac.digest(signed, part.encode(), "sha256")
        return signed.hex()

    def refuse(self, status, code):
        region = f"<Region>{self.server.region}</Region>" * (status == 400)
        self.answer(status, f"<Error><Code>{code}</Code>{region}</Error>".encode())

    def answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("x-amz-bucket-region", self.server.region)
        self.send_header("ETag", '"0"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass
