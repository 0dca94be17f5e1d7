"""Which requests are sent to the same replica."""

import pytest

from serve.ray.affinity import prefix_key


@pytest.mark.parametrize(
    ("one", "other", "together"),
    [
        ({"prompt": "a" * 2000 + "b"}, {"prompt": ["a" * 2000 + "c"]}, True),
        ({"prompt": [1] * 300 + [2]}, {"prompt": [[1] * 300]}, True),
        ({"prompt": "a"}, {"prompt": "b"}, False),
        ({"input": "a"}, {"input": "b"}, False),
        ({"input": "a", "prompt_cache_key": "k"}, {"input": "b", "prompt_cache_key": "k"}, True),
        ({"input": [{"content": [{"text": "a", "cache_control": {}}]}]}, {"input": [{"content": "a"}]}, True),
        ({"messages": ["system", "user"]}, {"messages": ["system", "user", "assistant", "user"]}, True),
        ({"messages": ["system", "user"]}, {"messages": ["system", "developer", "user"]}, False),
    ],
)
def test_requests_that_start_alike_are_named_alike(one, other, together):
    def key(body):
        messages = [{"role": role, "content": role * 500} for role in body.get("messages", ())]
        return prefix_key({"messages": messages} if messages else body)

    assert key(one) and (key(one) == key(other)) == together
    assert prefix_key({}) is prefix_key({"prompt": 3, "messages": [4]}) is None


def test_one_question_about_many_images_is_spread_over_the_replicas():
    def key(data, **mark):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{'A' * 2000}{data}"}, **mark}
        return prefix_key({"messages": [{"role": "user", "content": [image, "Describe it."]}]})

    assert key("B") == key("B", cache_control={}) != key("C")
