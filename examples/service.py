"""A model behind HTTP, with FastAPI.

    pip install fastapi uvicorn
    python service.py small 8000        # a model's folder, where hf-pcgmlm is installed
    python service.py my_tagger 8000    # or the name of a model's installed wheel
    curl 127.0.0.1:8000/predict --json '{"texts": ["Ada Lovelace was born in London."]}'

It listens on this machine only, and has no authentication. Put a proxy in front of it before you open it to others.
"""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, HTTPException


def service(model: str) -> FastAPI:
    is_folder = Path(model).is_dir()
    runtime = importlib.import_module("pcgmlm_runtime" if is_folder else model)  # a wheel has its own copy
    predictor = runtime.Predictor(model, threads=1) if is_folder else runtime.load(threads=1)
    app = FastAPI()

    @app.post("/predict")  # FastAPI runs a plain function in a pool of threads, which can share one `Predictor`
    def predict(
        texts: Annotated[list[str | dict[str, str]], Body(embed=True, max_length=1000)],
    ) -> list[dict[str, Any]]:
        try:
            return predictor.predict(texts)
        except runtime.UsageError as error:
            raise HTTPException(422, str(error)) from error

    return app


if __name__ == "__main__":
    model, port = sys.argv[1:]
    uvicorn.run(service(model), host="127.0.0.1", port=int(port))
