"""A model behind HTTP, with FastAPI.

    pip install fastapi uvicorn
    python examples/service.py small 8000
    curl 127.0.0.1:8000/predict --json '{"texts": ["Ada Lovelace was born in London."]}'

It listens on this machine only, and has no authentication. Put a proxy in front of it before you open it to others.
"""

import sys
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, HTTPException

from pcgmlm_runtime import Predictor, UsageError


def service(predictor: Predictor) -> FastAPI:
    app = FastAPI()

    @app.post("/predict")  # FastAPI runs a plain function in a pool of threads, which can share one `Predictor`
    def predict(
        texts: Annotated[list[str | dict[str, str]], Body(embed=True, max_length=1000)],
    ) -> list[dict[str, Any]]:
        try:
            return predictor.predict(texts)
        except UsageError as error:
            raise HTTPException(422, str(error)) from error

    return app


if __name__ == "__main__":
    model, port = sys.argv[1:]
    uvicorn.run(service(Predictor(model)), host="127.0.0.1", port=int(port))
