"""moto's server, in place of S3."""

import http.client
import os
from contextlib import contextmanager


@contextmanager
def moto_s3():
    """Yields the variables that lead to it, and to nothing else. It has a bucket called `bucket`.

    All moto servers of a process share their objects, so each test keeps to a prefix of its own.
    """
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        port = moto.get_host_and_port()[1]
        link = http.client.HTTPConnection("127.0.0.1", port)
        link.request("PUT", "/bucket")
        assert link.getresponse().status == 200
        link.close()
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "a",
            "AWS_SECRET_ACCESS_KEY": "b",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
    finally:
        moto.stop()
