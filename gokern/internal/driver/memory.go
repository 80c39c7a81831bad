package driver

// #include "calls.h"
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"
)

// Address is a place in the address space that the host and the GPUs share.
type Address uintptr

// Pointer returns the address as a pointer. None of this memory is Go's.
func (a Address) Pointer() unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&a)) }

func allocating(bytes int64, kind string) string {
	return fmt.Sprintf("allocating %d bytes (%.2f GiB) of %s memory", bytes, float64(bytes)/(1<<30), kind)
}

// Allocate returns device memory that any stream may use at once.
func Allocate(bytes int64) (Address, error) {
	if g := simulating(); g != nil {
		return allocateSimulated(g, bytes)
	}
	address, err := cu.MemAlloc(bytes)
	return Address(address), wrap(allocating(bytes, "GPU"), err)
}

// Free waits for the GPU and releases memory from [Allocate].
func Free(a Address) error {
	if simulating() != nil {
		return freeSimulated(a)
	}
	return wrap("freeing GPU memory", cu.MemFree(cu.DevicePtr(a)))
}

// AllocateManaged returns memory that migrates between the host and the GPU. [Free] releases it.
func AllocateManaged(bytes int64) (Address, error) {
	if g := simulating(); g != nil {
		return allocateSimulated(g, bytes)
	}
	address, err := cu.MemAllocManaged(bytes, cu.AttachGlobal)
	return Address(address), wrap(allocating(bytes, "managed"), err)
}

// Available returns the bytes that are free on the GPU.
func Available() (int64, error) {
	if g := simulating(); g != nil {
		return g.MemoryBytes, nil
	}
	free, _, err := cu.MemInfo()
	return free, wrap("asking for the free memory", err)
}

// AllocatePinned returns page-locked host memory.
func AllocatePinned(bytes int64) (Address, error) {
	if g := simulating(); g != nil {
		return allocateSimulated(g, bytes)
	}
	var address unsafe.Pointer
	status := C.cuMemHostAlloc(&address, C.size_t(bytes), C.CU_MEMHOSTALLOC_PORTABLE)
	return Address(address), check(allocating(bytes, "pinned"), status)
}

// FreePinned releases memory from [AllocatePinned].
func FreePinned(a Address) error {
	if simulating() != nil {
		return freeSimulated(a)
	}
	return wrap("freeing pinned memory", cu.MemFreeHost(a.Pointer()))
}

// Pool is a stream-ordered allocator.
type Pool uintptr

// NewPool returns a pool that gives idle memory beyond keep bytes back to the system.
func NewPool(ordinal int, keep int64) (Pool, error) {
	var pool C.uintptr_t
	status := C.gk_pool_create(&pool, C.int(ordinal), C.cuuint64_t(keep))
	return Pool(pool), check("creating a memory pool", status)
}

// Allocate returns memory for the stream's later work.
func (p Pool) Allocate(bytes int64, s Stream) (Address, error) {
	var address C.CUdeviceptr
	if status := C.gk_pool_allocate(&address, C.size_t(bytes), C.uintptr_t(p), C.uintptr_t(s)); status != C.CUDA_SUCCESS {
		return 0, check(allocating(bytes, "GPU"), status)
	}
	return Address(address), nil
}

// Idle returns the bytes that the pool has from the system and has not allocated.
func (p Pool) Idle() (int64, error) {
	var reserved, used C.cuuint64_t
	status := C.gk_pool_bytes(&reserved, &used, C.uintptr_t(p))
	return max(int64(reserved)-int64(used), 0), check("asking for a memory pool's size", status)
}

// Free returns memory to its pool behind the stream's work so far.
func (s Stream) Free(a Address) error {
	return check("freeing GPU memory", C.gk_pool_free(C.CUdeviceptr(a), C.uintptr_t(s)))
}

// Copy queues a copy between any two kinds of memory, on the host or the stream's GPU.
func (s Stream) Copy(to, from Address, bytes int64) error {
	if simulating() != nil {
		return copySimulated(to, from, bytes)
	}
	return check("copying memory", C.gk_copy(C.CUdeviceptr(to), C.CUdeviceptr(from), C.size_t(bytes), C.uintptr_t(s)))
}

// CopyBetween queues a copy from one GPU to another. [Stream.Copy] fails at that for memory from a pool or from
// cuMemMap, unless the GPUs have been given access to each other.
func (s Stream) CopyBetween(to Address, toContext Context, from Address, fromContext Context, bytes int64) error {
	for _, ends := range [][2]Context{{toContext, fromContext}, {fromContext, toContext}} {
		if ends[0].simulated() { // whose memory is pageable memory to the other
			return ends[1].Do(func() error { return cmp.Or(s.Copy(to, from, bytes), s.Synchronize()) })
		}
	}
	return check("copying memory between GPUs", C.gk_copy_between(C.CUdeviceptr(to), handle(toContext.cu),
		C.CUdeviceptr(from), handle(fromContext.cu), C.size_t(bytes), C.uintptr_t(s)))
}

// Owner returns the GPU that an address was allocated for, or -1 if CUDA does not know the address.
// It needs no context.
func Owner(a Address) (int, error) {
	var ordinal C.int
	status := C.gk_owner(&ordinal, C.CUdeviceptr(a))
	if status == C.CUDA_ERROR_INVALID_VALUE || status == C.CUDA_ERROR_INVALID_CONTEXT {
		return -1, nil
	}
	return max(int(ordinal), -1), check("looking up an address", status)
}
