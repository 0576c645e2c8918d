"""A tiny CSM, made and saved by transformers, against its own `generate` and processor."""

import json
from typing import NamedTuple

import pytest
import torch
from support import assert_within, edited_checkpoint, job_of
from support.adapters import saved_and_merged, trained
from support.hybrid_models import eager
from support.server import serving

import framekiln
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare

transformers = pytest.importorskip("transformers")

CODEBOOKS = 4
CODES = 32
FRAMES = 12
GREEDY = {"temperature": 0, "max_frames": FRAMES}
TEXT = "The kiln is warm."
TEMPLATE = (
    "{% for turn in messages %}{{ bos_token }}[{{ turn.role }}]{{ turn.content[0].text }}{{ eos_token }}"
    "{% if turn.content | length > 1 %}<|AUDIO|><|audio_eos|>{% endif %}{% endfor %}"
)


class Reference(NamedTuple):
    folder: object
    model: object
    processor: object

    def generate(self, speaker, text, turns=()):
        """Greedy codes and audio, after `turns` of (speaker, words, samples)."""
        said = [
            {"role": who, "content": [{"type": "text", "text": words}, {"type": "audio", "audio": samples.numpy()}]}
            for who, words, samples in turns
        ]
        said.append({"role": speaker, "content": [{"type": "text", "text": text}]})
        inputs = self.processor.apply_chat_template(said, tokenize=True, return_dict=True, return_tensors="pt")
        options = {"do_sample": False, "depth_decoder_do_sample": False, "max_new_tokens": FRAMES}
        output = self.model.generate(**inputs, **options, output_audio=True, return_dict_in_generate=True)
        return output.sequences[0], output.audio[0]


def tiny_processor():
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "</s>", "<|AUDIO|>", "<|audio_eos|>"])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    return transformers.CsmProcessor(transformers.EncodecFeatureExtractor(), wrapped, chat_template=TEMPLATE)


def tiny_model():
    def blocks(width, layers, longest):
        rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 0.125}
        rope |= {"high_freq_factor": 0.5, "original_max_position_embeddings": longest // 2}
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": longest}
        return sizes | {"rope_parameters": rope, "vocab_size": CODES + 3, "num_codebooks": CODEBOOKS}

    mimi = {"model_type": "mimi", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_filters": 4}
    mimi |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "upsample_groups": 32}
    mimi |= {"codebook_size": CODES, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    config = transformers.CsmConfig(
        **blocks(64, 2, 256),
        depth_decoder_config=blocks(32, 2, CODEBOOKS + 1) | {"backbone_hidden_size": 64},
        codec_config=mimi | {"num_quantizers": CODEBOOKS},
        text_vocab_size=260,
        bos_token_id=256,
        pad_token_id=258,
        audio_token_id=258,
        audio_eos_token_id=259,
        codebook_pad_token_id=CODES + 2,
    )
    torch.manual_seed(0)
    model = transformers.CsmForConditionalGeneration(config).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("embed_sum"):
                tensor.normal_()
            elif tensor.dim() > 1 and not name.startswith("codec_model"):
                tensor.normal_(std=0.2)
        model.lm_head.weight[CODES:] = 0  # as a trained model never draws what its codec lacks
        model.depth_decoder.codebooks_head.weight[:, :, CODES:] = 0
    return model


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    made = Reference(tmp_path_factory.mktemp("csm"), tiny_model(), tiny_processor())
    made.model.save_pretrained(made.folder)
    made.processor.save_pretrained(made.folder)
    return made


@pytest.fixture(scope="module")
def model(reference, tmp_path_factory):
    return eager(reference.folder, tmp_path_factory.mktemp("eager"))


def clip(seed, samples):
    return 0.3 * torch.randn(samples, generator=torch.Generator().manual_seed(seed))


TURNS = [("0", "Is it lit?", clip(1, 7000)), ("1", "Since dawn.", clip(2, 9600))]


def voices(model):
    return [model.encode_voice((samples[None], 24000), f"[{who}] {words}") for who, words, samples in TURNS]


def assert_matches(model, reference, speaker, turns):
    codes, audio = reference.generate(speaker, TEXT, turns)
    settings = {"speaker": speaker, "voice": voices(model) if turns else None, **GREEDY}
    assert len(codes.unique()) > CODEBOOKS
    assert model.generate(TEXT, **settings).codes.tolist() == codes.tolist()
    whole = model.speak(TEXT, **settings).waveform
    assert_within(whole[0], audio, 1e-4 * audio.abs().max())
    assert torch.equal(torch.cat([piece.waveform for piece in model.stream(TEXT, **settings)], dim=1), whole)


CONVERSATIONS = pytest.mark.parametrize(
    ("speaker", "turns"), [("0", []), ("1", []), ("0", TURNS)], ids=["0", "1", "turns"]
)


@CONVERSATIONS
def test_greedy_codes_and_audio_are_transformers(model, reference, speaker, turns):
    assert_matches(model, reference, speaker, turns)


@pytest.mark.gpu
@CONVERSATIONS
@pytest.mark.parametrize("batch", [1, 2])
def test_a_gpus_are_too(built, reference, speaker, turns, batch):
    bundle = built(f"csm-{batch}", reference.folder, device="cuda", dtype="float32", batch=batch)
    assert_matches(framekiln.load(bundle), reference, speaker, turns)


def test_a_lora_that_reaches_mimi_too_gives_pefts_merged_model(reference, tmp_path):
    merged = saved_and_merged(trained(tiny_model(), target_modules=["q_proj", "down_proj"]), tmp_path / "lora")
    tuned = eager(reference.folder, tmp_path, adapters=((str(tmp_path / "lora"), 1.0),))
    assert_matches(tuned, reference._replace(model=merged), "0", [])
    assert not torch.equal(tuned.generate(TEXT, **GREEDY).codes, reference.generate("0", TEXT)[0])


def test_a_frame_of_zeros_stops(reference, tmp_path):
    def silence(tensors):
        tensors["lm_head.weight"].zero_()
        tensors["depth_decoder.codebooks_head.weight"][:-1] = 0

    quiet = eager(edited_checkpoint(reference.folder, tmp_path / "quiet", tensors=silence), tmp_path, codec="none")
    output = quiet.generate(TEXT, min_frames=2, **GREEDY)
    assert (len(output.codes), output.finish_reason) == (2, "stop")


def test_a_tag_or_the_setting_names_the_speaker(model):
    def rows(text, **settings):
        return job_of(model, text, settings).prompts[0][0].tolist()

    assert rows(TEXT) == rows(TEXT, speaker="0") != rows(TEXT, speaker=1)
    assert rows(f"[1]{TEXT}") == rows(f"[1] {TEXT}", speaker="0") == rows(TEXT, speaker="1")
    voice = model.encode_voice((TURNS[0][2][None], 24000))
    assert rows(TEXT, voice=voice, transcript="Hi.", speaker=7) == rows(f"[7]{TEXT}", voice=voice, transcript="[7]Hi.")
    with pytest.raises(framekiln.Error, match=r"Unknown speaker 'maya'.* 0, 1"):
        rows(TEXT, speaker="maya")
    with pytest.raises(framekiln.Error, match="Give the transcript"):
        rows(TEXT, voice=voice)


def test_a_later_chunk_follows_the_first_as_its_turn(model):
    first = "The kiln was lit before dawn, and it is warm."
    settings = {"temperature": 0, "max_frames": 5}
    codes = model.generate(f"{first}\n\n{TEXT}", **settings).codes
    assert torch.equal(codes[5:], model.generate(TEXT, voice=framekiln.Voice(codes[:5], first), **settings).codes)


def test_a_tag_holds_until_the_next(model):
    def rows(text, **settings):
        return [branches[0].tolist() for branches in job_of(model, text, settings).prompts]

    assert rows("[1] One.\n\nTwo.\n\n[2]Three.\n\nFour.") == rows("[1]One.\n\n[1]Two.\n\n[2]Three.\n\n[2]Four.")


def test_the_server_takes_a_speaker_as_a_number(model):
    request = {"input": TEXT, "response_format": "pcm", "temperature": 0, "max_frames": 2}
    with serving(model) as server:
        assert server.ask(request | {"speaker": 123456}) == server.ask(request | {"speaker": "123456"})
        assert server.ask(request | {"speaker": 123456}) != server.ask(request)


def test_the_generation_config_gives_the_defaults(reference, tmp_path):
    folder = edited_checkpoint(reference.folder, tmp_path / "tuned")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "depth_decoder_top_k": 5}))
    defaults = prepare(str(folder), Options(codec="none"), outline=True).plan.defaults
    assert (defaults["temperature"], defaults["predictor_temperature"], defaults["predictor_top_k"]) == (0.7, 0.9, 5)


def test_the_released_shape_has_an_outline():
    plan = prepare("csm-1b", Options(dtype="bfloat16"), random_weights=True, outline=True).plan
    assert (len(plan.decoder.channels), plan.codec.codebooks, plan.codec.sample_rate) == (32, 32, 24000)
