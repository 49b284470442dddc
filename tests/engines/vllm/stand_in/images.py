"""How the stand-in takes images, as vLLM's `/inference/v1/generate` does. Only for Idefics3."""

import base64
import hashlib
import io

import torch
from PIL import Image


class CacheMiss(Exception):
    """A request names an image that the server does not have."""


def resolve_images(body, processor, settings, pixel_cache):
    """Return the prompt's ids and each image's hash and span, with uploaded images expanded and cached."""
    features = body.get("features") or {"mm_hashes": {"image": []}, "mm_placeholders": {"image": []}}
    hashes, spans = list(features["mm_hashes"]["image"]), list(features["mm_placeholders"]["image"])
    ids, tag = list(body["token_ids"]), processor.image_token_id
    for part in body.get("content_parts", []):
        data = base64.b64decode(part["url"].partition(",")[2])
        image = Image.open(io.BytesIO(data)).convert("RGB")
        inputs = processor(text=[processor.image_token], images=[[image]], return_tensors="pt", **settings)
        expanded = inputs["input_ids"][0].tolist()
        # The first placeholder after the known images is taken for this one, even if it was sampled.
        at = ids.index(tag, max((span["offset"] + span["length"] for span in spans), default=0))
        ids[at : at + 1] = expanded
        hashes.append("content:" + hashlib.sha256(data).hexdigest())
        spans.append({"offset": at, "length": len(expanded), "is_embed": [x == tag for x in expanded]})
        pixel_cache[hashes[-1]] = inputs["pixel_values"], inputs["pixel_attention_mask"]
    if not pixel_cache.keys() >= set(hashes):
        raise CacheMiss
    return ids, hashes, spans


@torch.inference_mode()
def embed(model, ids, hashes, spans, pixel_cache, encoder_cache):
    """Return the `[1, tokens, hidden]` embeddings of a prompt. The encoder's outputs are cached by hash."""
    embeddings = model.get_input_embeddings()(torch.tensor(ids))
    for name, span in zip(hashes, spans):
        if name not in encoder_cache:
            features = model.get_image_features(*pixel_cache[name]).pooler_output
            encoder_cache[name] = torch.cat(list(features)).flatten(0, -2)
        embeddings[span["offset"] + torch.tensor(span["is_embed"]).nonzero()[:, 0]] = encoder_cache[name]
    return embeddings[None]


def as_generate_choice(choice):
    """Return a completion's choice in the form that `/inference/v1/generate` gives it."""
    pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"]) if choice["logprobs"] else None
    logprobs = pairs and {"content": [{"token_id": token, "logprob": value} for token, value in pairs]}
    kept = "index", "finish_reason", "stop_reason", "token_ids", "weight_versions"
    return {name: choice[name] for name in kept} | {"logprobs": logprobs}
