"""The checks of Host, Origin and the token. No test opens a socket."""

import pytest
from serving_helpers import open_client

import covidjax
from covidjax.serving.access import AccessPolicy

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def client(radiomics_model):
    with open_client(radiomics_model) as test_client:
        yield test_client


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, 200),
        ({"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "site.example@localhost"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_host_and_origin_are_checked(client, headers, expected_status):
    response = client.get("/v1/cases", headers=headers)
    assert response.status_code == expected_status
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert response.headers["Cache-Control"] == "no-store"
    assert "Access-Control-Allow-Origin" not in response.headers


def test_token_guards_every_route_with_data(radiomics_model):
    with open_client(radiomics_model, TOKEN) as client:
        client.headers["Host"] = "workstation.example:8000"
        authorization = {"Authorization": f"Bearer {TOKEN}"}
        routes = client.get("/openapi.json", headers=authorization).json()["paths"]
        del routes["/health"]
        assert len(routes) > 8
        for path, methods in routes.items():
            for method in methods:
                assert client.request(method, path).status_code == 401
        for value in (b"Bearer", b"Bearer \xe9", f"Bearer {TOKEN}0", f"Basic {TOKEN}"):
            assert client.get("/v1/model", headers={"Authorization": value}).status_code == 401
        assert client.get("/v1/model", headers=authorization).status_code == 200
        for path in ("/", "/health", "/static/main.js"):
            assert client.get(path).status_code == 200


def test_only_a_loopback_address_has_no_token():
    for host in ("127.0.0.1", "::1", "localhost"):
        assert AccessPolicy.from_host(host, None).token is None
    tokens = {
        AccessPolicy.from_host(host, None).token for host in ("0.0.0.0", "::", "", "a.example")
    }
    assert [len(token) for token in tokens] == [32] * 4
    assert AccessPolicy.from_host("127.0.0.1", TOKEN).token == TOKEN
    for token in ("", "short"):
        with pytest.raises(covidjax.InputError, match="at least 16 characters"):
            AccessPolicy.from_host("0.0.0.0", token)


@pytest.mark.parametrize(
    "path", ["/static/%2e%2e/app.py", "/static/..%2fapp.py", "/v1/cases/app.py/slices/1/pixels"]
)
def test_no_path_that_a_client_names_is_served(client, path):
    assert client.get(path).status_code == 404
