"""Fills in masked words with pretrained BERT, through Cupola and in eager, and compares the two.

Needs `transformers`, and downloads google-bert/bert-base-uncased (440 MB) the first time.
"""

import torch
from transformers import AutoTokenizer, BertForMaskedLM

MODEL = "google-bert/bert-base-uncased"
BATCHES = [
    ["The capital of France is [MASK].", "A compiler turns source [MASK] into a program that a machine can run."],
    ["Water freezes at zero [MASK].", "She opened the [MASK] and walked in.", "Cats like to chase [MASK]."],
    ["The sun rises in the [MASK] and sets in the west, and has done so every day.", "Two and two make [MASK]."],
]


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = BertForMaskedLM.from_pretrained(MODEL).to(device).eval()
    compiled = torch.compile(model, backend="cupola")

    agreed = total = 0
    worst = 0.0
    for sentences in BATCHES:
        inputs = tokenizer(sentences, padding=True, return_tensors="pt").to(device)
        logits, expected = compiled(**inputs).logits, model(**inputs).logits
        words = logits.argmax(-1)
        agreed += int((words == expected.argmax(-1)).sum())
        total += words.numel()
        worst = max(worst, float((logits - expected).abs().max()))
        for sentence, word in zip(sentences, words[inputs.input_ids == tokenizer.mask_token_id], strict=True):
            print(sentence.replace("[MASK]", f"[{tokenizer.decode(word)}]"))

    print(f"\n{agreed} of {total} predictions are eager's; the logits differ by at most {worst:.1e}")
    if agreed < total:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
