package cublas

import (
	"sync"

	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
)

// This file decides whether a GPU's dense products default to cuBLAS.

// Wanted reports whether gokern lacks a tuned kernel for a GPU's best tensor cores: Turing's, and the data-centre Blackwell's. A
// simulated GPU, or one that poses as another, is there to run gokern's own kernels.
func Wanted(gpu *driver.Properties) bool {
	return !gpu.Simulated && gpu.Arch == gpu.Actual && (gpu.Arch == 75 || gpu.Arch/10 == 10)
}

// offer is the copies of cuBLAS that a GPU may default to, and what came of trying them.
type offer struct {
	candidates []string
	once       sync.Once
	taken      bool
}

var offers sync.Map // *device.GPU to *offer

// Offer lets a GPU that is [Wanted] default to one of the candidates. Nothing is opened yet.
func Offer(gpu *device.GPU, candidates []string) {
	offers.LoadOrStore(gpu, &offer{candidates: candidates})
}

// Offered reports whether it has been.
func Offered(gpu *device.GPU) bool {
	_, ok := offers.Load(gpu)
	return ok
}

// Settle reports whether an [Offered] GPU's products default to cuBLAS. The first of them, on the stream, decides for the whole
// process, so that the same call always gives the same bits. The answer is no if cuBLAS is missing, or cannot start, as it cannot
// within a capture.
func Settle(gpu *device.GPU, stream driver.Stream) bool {
	found, _ := offers.Load(gpu)
	o := found.(*offer)
	o.once.Do(func() { o.taken = gpu.Do(func() error { return Open(gpu, o.candidates, stream) }) == nil })
	return o.taken
}
