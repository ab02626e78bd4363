# `make docs` generates this file.
# ruff: noqa: I001
import gradtape.ops.fourier
import numpy.fft
import typing

fft: typing.Callable[..., typing.Any]
fft2: typing.Callable[..., typing.Any]
fftfreq = numpy.fft.fftfreq
fftn: typing.Callable[..., typing.Any]
fftshift = gradtape.ops.fourier.fftshift
hfft: typing.Callable[..., typing.Any]
ifft: typing.Callable[..., typing.Any]
ifft2: typing.Callable[..., typing.Any]
ifftn: typing.Callable[..., typing.Any]
ifftshift = gradtape.ops.fourier.ifftshift
ihfft: typing.Callable[..., typing.Any]
irfft: typing.Callable[..., typing.Any]
irfft2: typing.Callable[..., typing.Any]
irfftn: typing.Callable[..., typing.Any]
rfft: typing.Callable[..., typing.Any]
rfft2: typing.Callable[..., typing.Any]
rfftfreq = numpy.fft.rfftfreq
rfftn: typing.Callable[..., typing.Any]
