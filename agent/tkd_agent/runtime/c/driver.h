/* A GPU's driver is found when the first instance is made, so that a library loads, and says why, without one. */
#ifndef TKD_DRIVER_H
#define TKD_DRIVER_H

#include <dlfcn.h>

#ifdef TKD_VENDOR_HEADERS
#define CONSTANT(name, value) _Static_assert(name == (value), #name)
#define DECLARE(result, name, ...) \
    result (*name)(__VA_ARGS__);   \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name);
#else
#define CONSTANT(name, value) enum { name = (value) }
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
#endif

/* Sets one member of `api` from `library`, or returns from the calling function. */
#define RESOLVE(result, name, ...)                                      \
    if ((api.name = (result(*)(__VA_ARGS__))dlsym(library, #name)) == NULL) \
        return fail(TKD_NO_DEVICE, "the GPU's driver has no %s; install a newer one", #name);

/* Sets one member too, and clears `has_all` if the driver lacks that function. */
#define RESOLVE_IF_THERE(result, name, ...) \
    has_all &= (api.name = (result(*)(__VA_ARGS__))dlsym(library, #name)) != NULL;

#endif
