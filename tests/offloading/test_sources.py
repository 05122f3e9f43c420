from unittest import mock

import torch

from quantpass.offloading.sources import Pages


def test_host_memory_is_pinned_once_where_it_lies_and_at_its_own_size(monkeypatch):
    runtime = mock.MagicMock(**{"cudaHostRegister.return_value": 0})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "synchronize", runtime.synchronize)
    monkeypatch.setattr(torch.cuda, "device", current := mock.MagicMock())
    size, device = (1 << 20) + 4096, torch.device("cuda")
    pages = Pages(size)
    address = pages.bytes.data_ptr()
    pages.register(device)
    pages.register(device)
    del pages
    assert current.call_args_list == [mock.call(device)] * 2
    assert runtime.mock_calls == [
        mock.call.cudaHostRegister(address, size, 1),
        mock.call.synchronize(device),
        mock.call.cudaHostUnregister(address),
    ]
