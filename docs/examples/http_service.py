"""A model behind HTTP, whose address and version are in MODEL_URL and MODEL_VERSION."""

import os

import requests

import jaxdef


def build():
    url, session = os.environ["MODEL_URL"], requests.Session()

    def ask(images):
        # The request and the reply have the form of TensorFlow Serving's REST interface.
        reply = session.post(url, json={"instances": images.tolist()}, timeout=30)
        reply.raise_for_status()  # jaxdef needs this error to tell a busy service from a bug.
        return reply.json()["predictions"]

    # Earlier results are reused while the version stays the same. With none, nothing is reused.
    version = os.environ.get("MODEL_VERSION")
    return jaxdef.BlackBox(ask, num_classes=10, returns="probabilities", version=version)
