"""Seeded random traffic on an engine with short blocks, and too few of them."""

import random
from dataclasses import dataclass, field

import pytest

from checkpoints import assert_answers_are_close, seeded
from serving import AT_RANDOM, BOUND, NGRAM, ON_GPU, assert_on_deltafold, counter, likeliest, start

STEPS, LONGEST = 400, 256
DRAFTS = {"speculative_config": NGRAM | AT_RANDOM}
SMALL_PAGES = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
SIZES = {
    "block_size": 32,
    "max_model_len": LONGEST,
    "max_num_batched_tokens": 96,
    "num_gpu_blocks_override": 40,
}


@dataclass
class Answer:
    context: list
    said: list = field(default_factory=list)
    rivals: list = field(default_factory=list)


class Traffic:
    def __init__(self, engine, seed):
        self.engine, self.draw = engine, random.Random(seed)
        self.texts = [self.words(150) for _ in range(2)]
        self.open, self.streaming, self.answers = {}, set(), []

    def words(self, count):
        return [self.draw.randrange(2, 512) for _ in range(count)]

    def sampling(self, copies=1):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        return SamplingParams(
            n=copies,
            seed=self.draw.randrange(1000),
            max_tokens=self.draw.choice([1, 2, 5, 20, 60]),
            stop_token_ids=self.words(self.draw.choice([0, 20, 100])),
            ignore_eos=True,
            logprobs=5,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )

    def add_request(self, name):
        """A part of an earlier text, which may be of what the model said, and perhaps more."""
        text = self.draw.choice(self.texts[:2] + self.texts[-4:])
        length = self.draw.choice([1, len(text), self.draw.randint(1, len(text))])
        prompt = (text[:length] + self.words(self.draw.choice([0, 0, 1, 3, 40])))[: LONGEST - 8]
        copies = self.draw.choice([0, 1, 1, 2])
        self.open[name] = {copy: Answer(prompt) for copy in range(copies or 1)}
        if copies:
            self.engine.add_request(name, {"prompt_token_ids": prompt}, self.sampling(copies))
        else:
            self.streaming.add(name)
            self.add_turn(name, prompt)

    def add_turn(self, name, tokens):
        """Streaming input, as AsyncLLM sends it. That would need the engine in another process."""
        prompt = {"type": "token", "prompt_token_ids": list(tokens)}
        request = self.engine.input_processor.process_inputs(
            name, prompt, self.sampling(), supported_tasks=("generate",), resumable=True
        )
        request.external_req_id = name
        self.engine.output_processor.add_request(request, None)
        self.engine.engine_core.add_request(request)

    def abort(self, name):
        self.engine.abort_request([name])
        self.answers += self.open.pop(name).values()

    def receive(self, name, new):
        answer = self.open[name][new.index]
        answer.said += new.token_ids
        answer.rivals += likeliest(new) if new.token_ids else []
        if not new.finish_reason:
            return
        self.answers.append(self.open[name].pop(new.index))
        self.texts.append(answer.context + answer.said)
        if name in self.streaming:
            more = self.words(self.draw.choice([1, 3, 20]))
            context = answer.context + answer.said[:-1] + more
            if len(context) > LONGEST - 8 or self.draw.random() < 0.2:
                self.abort(name)
                return
            self.open[name][0] = Answer(context)
            self.add_turn(name, more)
        elif not self.open[name]:
            del self.open[name]

    def step(self, number):
        if len(self.open) < 5 and self.draw.random() < 0.4:
            self.add_request(str(number))
        if self.open and self.draw.random() < 0.02:
            self.abort(self.draw.choice(list(self.open)))
        if not self.streaming & self.open.keys() and self.draw.random() < 0.03:
            self.engine.reset_prefix_cache(reset_running_requests=True)
        if self.engine.has_unfinished_requests():
            for output in self.engine.step():
                for new in output.outputs:
                    self.receive(output.request_id, new)


CASES = {
    "drafts": DRAFTS,
    "plain": {},
    "deeper": {**DRAFTS, "async_scheduling_depth": 3},
    "in-turn": {**DRAFTS, "async_scheduling": False},
    "uncached": {**DRAFTS, "enable_prefix_caching": False},
    "fine-hits": {**DRAFTS, "prefix_match_unit": 16},
    "fine-hits-plain": {"prefix_match_unit": 16},
    "short-chunks": {**DRAFTS, "long_prefill_token_threshold": 3},
}


@pytest.mark.skipif(ON_GPU, reason="only f32 tells one wrong state from rounding")
@pytest.mark.parametrize(
    "case", ["drafts", *(pytest.param(name, marks=pytest.mark.slow) for name in [*CASES][1:])]
)
def test_every_answer_is_right(tmp_path, case):
    folder = seeded("qwen3_5", tmp_path, **SMALL_PAGES)
    llm = start(folder, **SIZES | CASES[case])
    traffic = Traffic(llm.llm_engine, seed=0)
    for number in range(STEPS):
        traffic.step(number)
    answers = [(each.context, each.said, each.rivals) for each in traffic.answers if each.said]
    assert len(answers) > STEPS / 10
    assert_answers_are_close(folder, answers, BOUND)
    if case != "uncached":
        assert counter(llm, "num_preemptions") > 0
        assert counter(llm, "prefix_cache_hits") > 0
    assert_on_deltafold(llm)
