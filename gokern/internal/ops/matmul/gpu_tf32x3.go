package matmul

import "gokern/gokern/internal/driver"

// SplitPays reports whether three TF32 products are faster than one on the CUDA cores. They are on the data-centre GPUs, whose
// TF32 rate is some eight times that of float32. On the others it is at most twice.
func SplitPays(gpu *driver.Properties) bool {
	return gpu.Arch == 80 || gpu.Arch == 90 || gpu.Arch/10 == 10
}
