# Sourced by scripts/drivers and by a bundle's `run`.
# shellcheck shell=bash

# wrap_vulkan_driver SOURCE DIRECTORY: builds vulkan_import_check.c from SOURCE in DIRECTORY, and puts it
# between Mesa and the driver of the manifest in VK_DRIVER_FILES.
wrap_vulkan_driver() {
    local library_pattern='("library_path" *: *")([^"]*)'
    [[ -f ${VK_DRIVER_FILES:-} && $(<"$VK_DRIVER_FILES") =~ $library_pattern ]] ||
        fail "VK_DRIVER_FILES is '${VK_DRIVER_FILES:-}', and must name the manifest of one Vulkan driver"
    export VULKAN_IMPORT_CHECK_DRIVER=${BASH_REMATCH[2]}
    cc -Wall -shared -fPIC -o "$2/vulkan_import_check.so" "$1"
    sed -E "s|$library_pattern|\1$2/vulkan_import_check.so|" "$VK_DRIVER_FILES" >"$2/vulkan_import_check.json"
    export VK_DRIVER_FILES=$2/vulkan_import_check.json
}
