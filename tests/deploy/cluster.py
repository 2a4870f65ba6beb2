"""A real kube-apiserver and etcd on loopback. There are no nodes, so objects are checked and never run."""

import json
import secrets
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.deploy.tools import background, free_ports, run
from tests.service.servers import wait_until


@contextmanager
def api_server(folder):
    """Yields the variables with which kubectl and helm reach it."""
    client_port, peer_port, port = free_ports(3)
    store, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    url, token = f"https://127.0.0.1:{port}", secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    key = folder / "accounts.key"
    run("openssl", "genrsa", "-out", key, 2048)
    etcd = [
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    apiserver = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # the default one refuses to advertise loopback
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={url}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    config = {
        "clusters": [
            {
                "name": "test",
                "cluster": {"server": url, "certificate-authority": str(folder / "apiserver.crt")},
            }
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))

    with (
        background("etcd", *etcd) as store_process,
        background("kube-apiserver", *apiserver) as process,
        httpx.Client(headers={"Authorization": f"Bearer {token}"}, verify=False, trust_env=False) as client,
    ):

        def ready():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return client.get(f"{url}/readyz").is_success

        wait_until(ready)
        yield {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
        for each in store_process, process:
            sockets = psutil.Process(each.pid).net_connections()
            assert {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end} == {
                "127.0.0.1"
            }
