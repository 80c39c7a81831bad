package driver

// #include "calls.h"
import "C"

import (
	"errors"
	"fmt"

	"gorgonia.org/cu"

	"gokern/gokern/internal/fault"
)

// check turns a driver status into a typed error. doing names the action, as in "launching a kernel".
func check(doing string, status C.CUresult) error {
	switch status {
	case C.CUDA_SUCCESS:
		return nil
	case C.CUDA_ERROR_OUT_OF_MEMORY:
		return fault.New(fault.OutOfMemory, "out of memory while %s", doing)
	case C.CUDA_ERROR_DEVICE_UNAVAILABLE:
		return fault.New(fault.NoDevice, `the GPU's compute mode keeps this process out; end the process that has it, or use device="cpu"`)
	case C.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
		return fault.New(fault.Value, "the kernel waits for its whole grid, which is too large to be resident at once")
	case C.CUDA_ERROR_ILLEGAL_ADDRESS, C.CUDA_ERROR_LAUNCH_TIMEOUT, C.CUDA_ERROR_ASSERT,
		C.CUDA_ERROR_HARDWARE_STACK_ERROR, C.CUDA_ERROR_ILLEGAL_INSTRUCTION, C.CUDA_ERROR_MISALIGNED_ADDRESS,
		C.CUDA_ERROR_INVALID_ADDRESS_SPACE, C.CUDA_ERROR_INVALID_PC, C.CUDA_ERROR_LAUNCH_FAILED,
		C.CUDA_ERROR_ECC_UNCORRECTABLE:
		return fault.New(fault.CUDA, "an earlier kernel has faulted (%s). CUDA cannot recover from that: "+
			"restart the process. compute-sanitizer finds the kernel", describe(status))
	}
	return fault.New(fault.CUDA, "%s failed (%s)", doing, describe(status))
}

// wrap is check for the errors of gorgonia.org/cu.
func wrap(doing string, err error) error { return check(doing, statusOf(err)) }

func statusOf(err error) C.CUresult {
	if err == nil {
		return C.CUDA_SUCCESS
	}
	status := cu.Unknown
	errors.As(err, &status)
	return C.CUresult(status)
}

func describe(status C.CUresult) string {
	var name, meaning *C.char
	if C.cuGetErrorName(status, &name) != C.CUDA_SUCCESS || C.cuGetErrorString(status, &meaning) != C.CUDA_SUCCESS {
		return fmt.Sprintf("CUDA error %d", status)
	}
	return C.GoString(name) + ": " + C.GoString(meaning)
}
