"""The table of routes."""

from onceward.front.http.routes import Route, Routes


def test_an_exact_path_goes_before_the_longest_prefix():
    routes, (exact, short, long) = Routes(), (Route(name) for name in "abc")
    routes.add("/v1/deep/exact", exact)
    routes.add_prefix("/v1", short)
    routes.add_prefix("/v1/deep/", long)
    found = map(routes.find, ["/v1/deep/exact/", "/v1", "/v1/deeper", "/v1/deep/x"])
    assert list(found) == [exact, short, short, long]
    assert routes.find("/v10") is routes.find("*") and not routes.find("/v10").is_public
